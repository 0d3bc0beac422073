"""Find the encoders and heads among the tensors that another program wrote."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch

from histopick.checkpoints.containers import Container, LazyTensor
from histopick.checkpoints.layouts.base import Source
from histopick.checkpoints.layouts.dino import PERIODS
from histopick.checkpoints.naming import NamedModel, named_models
from histopick.checkpoints.readers import VIT_KEY, Read, Reader, Translator, Wrapper, source_at
from histopick.checkpoints.sidecars import Hints, SidecarConfig
from histopick.encoders.base import Tensors
from histopick.encoders.keys import (
    UnnamedModelError,
    UnreadLayoutError,
    as_prefix,
    by_branch,
    overview,
    prefixes,
    spelt,
    under,
    unwrapped,
)
from histopick.encoders.weights import Branch, EncoderWeights, check_head, read_head
from histopick.errors import InputError, LimitError
from histopick.schemas.readings import ReadOptions

_POOLER = re.compile(r"(^|\.)(attn_pool|attentional_pool|attention_pool)")
_NO_NETWORK = re.compile(r"head|pred|proj|decoder|loss|classif|queue|optim|exp_avg|text|rng|random")
Lazy = Mapping[str, LazyTensor]
_HEAD_KEY = re.compile(r"((?:.*\.)?(?!\w*ibot)\w*head\.(?:mlp|layers)\.)(?:\d+\.)?\w+")
_OTHER_HEAD = re.compile(r"patch|pred|classif|linear")


@dataclass
class Found:
    branches: dict[str, Branch] = field(default_factory=dict)
    assumed: Hints = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    prefix_positions: int | None = None


@dataclass(frozen=True)
class ForeignFile:
    container: Container
    beside: SidecarConfig
    options: ReadOptions
    version: int

    def encoders(self) -> Found:
        """Read the encoders, with the first reader that takes them whole."""
        failures: list[InputError] = []
        for reader in self._readers(failures):
            try:
                if found := self._found_by(reader):
                    return self._with_doubts(found, reader)
            except LimitError:
                raise
            except InputError as error:
                failures.append(error)
            except (AttributeError, TypeError, ValueError) as error:
                if reader.named is None:
                    raise
                failures.append(InputError(f"its model's config is malformed ({error!r})."))
        if failures and not isinstance(failures[0], UnreadLayoutError):
            raise failures[0]
        named, key = self._named and self._named[0].spec.describe(), self.options.key
        absent = f"it holds no {named or 'encoder of a known kind'}{f' at {key}' if key else ''}."
        remedy = "Check --model" if self.options.model else "Name the architecture with --model"
        raise UnnamedModelError(
            f"{failures[0] if failures else absent} This layout is not read as it stands. Its keys "
            f"are: {overview(self._tensors)}. {remedy} (timm:NAME, "
            "hf:OWNER/NAME or py:MODULE:FUNCTION), and say where the encoder lies with --key."
        )

    @cached_property
    def _spelling(self) -> dict[str, str]:
        """Map keys without wrappers to the file's own, unless only a wrapper tells two apart."""
        counts = Counter(map(unwrapped, keys := self.container.tensors))
        return {unwrapped(key) if counts[unwrapped(key)] == 1 else key: key for key in keys}

    @cached_property
    def _tensors(self) -> dict[str, LazyTensor]:
        return {key: self.container.tensors[own] for key, own in self._spelling.items()}

    @cached_property
    def _outlines(self) -> Tensors:
        tensors = self._tensors.items()
        return {key: t.load() if key.endswith(PERIODS) else t.outline for key, t in tensors}

    @cached_property
    def sidecar(self) -> SidecarConfig:
        settings = {**self.beside.settings, **self.container.fields} if self.version > 1 else {}
        return replace(self.beside, settings=settings)

    @cached_property
    def _named(self) -> list[NamedModel]:
        return named_models(self.options.model, self.sidecar) if self.version > 1 else []

    def _readers(self, failures: list[InputError]) -> Iterator[Reader]:
        translator = Translator(self.sidecar, [*self._tensors], self.version)
        for named in self._named:
            try:
                is_plain = named.plain_vit() is not None
            except (AttributeError, InputError, TypeError) as error:
                failures.append(error if isinstance(error, InputError) else InputError(repr(error)))
                continue
            if is_plain:
                is_beside = named.config is self.beside.library  # which the layouts read anyway
                yield translator if is_beside else replace(translator, named=named)
            yield Wrapper(named)
            if self.options.model and named.dinov3():
                yield replace(translator, named=named)
        if not self.options.model:
            yield translator

    def _found_by(self, reader: Reader) -> Found | None:
        every, key = reader.places(self._outlines), self.options.key
        if not (places := at_key(key, every) if key else every):
            return None
        encoders, found = encoder_places(places, self._tensors, key), Found()
        trunks = tuple(re.sub(r"[^.]+\.$", "", place) for place in encoders.values())
        poolers = [k for k in self._tensors if k.startswith(trunks) and _POOLER.search(k)]
        if unread := [k for k in poolers if not (key or k.startswith(tuple(every)))]:
            raise InputError(
                f"its features pass through {overview(unread)}, which is not read. Name a function "
                "that builds the model with --model py:MODULE:FUNCTION. To score the trunk alone, "
                f"give --key {spelt(encoders.values())}."
            )
        if not key and (unused := [place for place in every if place not in encoders.values()]):
            found.notes.append(f"It also holds a model at {spelt(unused)}, which --key would read.")
        for name, heads in head_places(encoders, self._tensors, key).items():
            read = partial(self._read, reader, name, encoders[name], every)
            outline, assumed, notes, found.prefix_positions = read(None, is_outline=True)
            head = self._usable_head(heads, outline.width, found.notes)
            outline = replace(
                outline, head_tensors=read_head(under(head, self._outlines) if head else {})
            )
            read = partial(read, head)
            found.branches[name] = Branch(outline, partial(_weights, read), encoders[name])
            found.assumed |= assumed
            found.notes += notes
        if not key and (other := self._other_network(every, found)):
            found.notes.append(f"It also holds tensors at {other}, which are not scored.")
        return found

    def _usable_head(self, places: list[str], width: int | None, notes: list[str]) -> str | None:
        if len(places) > 1:
            notes.append(
                "No projection head is used, since the file has several candidates: "
                f"{spelt(places)}."
            )
        if len(places) != 1:
            return None
        try:
            check_head(read_head(under(places[0], self._outlines)), width)
        except (InputError, LookupError, RuntimeError):
            notes.append(f"No projection head is used, since {spelt(places)} is not like DINO's.")
            return None
        stem = places[0].removesuffix("layers.")
        if stem != places[0] and not any(
            key.startswith(f"{stem}last_layer") for key in self._tensors
        ):
            notes.append("Its projection head, in which LiDAR is measured, is assumed to use GELU.")
        return places[0]

    def _other_network(self, places: list[str], found: Found) -> str | None:
        """Find another network, such as the student of a frozen teacher that was recognised."""
        rest = {
            key: tensor.numel()
            for key, tensor in self._outlines.items()
            if not (key.startswith(tuple(places)) or _NO_NETWORK.search(key))
        }
        own = max(
            sum(t.numel() for t in b.outline.tensors.values()) for b in found.branches.values()
        )
        return overview(rest) if len(rest) > 10 and sum(rest.values()) > own / 20 else None

    def _read(
        self,
        reader: Reader,
        name: str,
        place: str,
        others: list[str],
        head: str | None,
        *,
        is_outline: bool = False,
    ) -> Read:
        tensors = source_at(place, self._outlines, others)
        head_tensors = under(head, self._outlines) if head else {}
        if not is_outline:
            tensors |= {k: self._tensors[place + k].load() for k in tensors if reader.needs(k)}
            head_tensors = {key: self._tensors[f"{head}{key}"].load() for key in head_tensors}
        matches = (VIT_KEY.fullmatch(self._spelling[place + key]) for key in tensors)
        prefix = next((match[1] for match in matches if match), place)
        source = Source(tensors, prefix, self.container.pickled, self.beside.library)
        return reader.read(name, source, read_head(head_tensors))

    def _with_doubts(self, found: Found, reader: Reader) -> Found:
        if (
            self._named
            and reader.named is None
            and self._named[0].config is not self.beside.library
        ):
            name = self._named[0].spec.describe()
            found.notes.append(
                f"The trainer's settings name {name}, which does not fit the file's tensors."
            )
        found.notes = [*dict.fromkeys([*found.notes, *self.beside.notes])]
        return found


def _weights(read: "partial[Read]") -> EncoderWeights:
    return read().weights


def at_key(key: str, places: list[str]) -> list[str]:
    """Return the place that the key spells out, or else those that it is a part of."""
    prefix = as_prefix(key)
    return [prefix] if prefix in places else [p for p in places if f".{prefix}" in f".{p}"]


def encoder_places(places: list[str], tensors: Lazy, key: str | None) -> dict[str, str]:
    """Return each branch's place. One that `key` singles out is named for it."""
    if key and len(places) == 1:
        return {re.sub(r"\s", "_", as_prefix(key)).removesuffix(".") or "model": places[0]}
    found = _without_twins(by_branch(places, lambda place: _is_averaged(place, tensors)), tensors)
    for name, own in found.items():
        if len(own) > 1:
            raise InputError(
                f"{spelt(own)} could each be its {name}. Choose one with --key, as in "
                f"--key {own[-1].removesuffix('.') or '.'}."
            )
    return {name: own[0] for name, own in found.items()}


def head_places(
    encoders: Mapping[str, str], tensors: Lazy, key: str | None
) -> dict[str, list[str]]:
    """Return each branch's head, or several where nothing tells which follows the class token."""
    places = prefixes(_HEAD_KEY, tensors)
    heads = by_branch(places, lambda place: _is_averaged(place, tensors))
    if key and len(encoders) == 1:
        ((name, place),) = encoders.items()
        # Its own head lies beside it, as `teacher.head` does, or says the same, as `teacher_head`.
        stem = re.sub(r"(?<=[._])(backbone|encoder|trunk)\..*", "", place)
        heads = {name: [head for head in places if head.startswith(stem)]}
    elif len(encoders) == len(heads) == 1:
        heads = dict(zip(encoders, heads.values(), strict=True))
    heads = {n: [p for p in own if not _OTHER_HEAD.search(p)] or own for n, own in heads.items()}
    return {name: _without_twins({name: heads.get(name, [])}, tensors)[name] for name in encoders}


def _is_averaged(place: str, tensors: Lazy) -> bool:
    if "averaging_state.n_averaged" in tensors:  # Lightning then saves the average as the model
        return place.startswith("state_dict.")
    counters = (key.removesuffix("n_averaged") for key in tensors if key.endswith(".n_averaged"))
    return place.startswith(tuple(counters))


def _without_twins(groups: dict[str, list[str]], tensors: Lazy) -> dict[str, list[str]]:
    """Keep one name of a module that is saved under several."""
    settled, result = [own[0] for own in groups.values() if len(own) == 1], {}
    for name, own in groups.items():
        kept: list[str] = []
        for place in own if len(own) > 1 else ():
            if not any(_are_twins(place, other, tensors) for other in (*kept, *settled)):
                kept.append(place)
        result[name] = kept or own[:1]
    return result


def _are_twins(first: str, second: str, tensors: Lazy) -> bool:
    a, b = under(first, tensors), under(second, tensors)
    return a.keys() == b.keys() and all(torch.equal(a[key].load(), b[key].load()) for key in a)
