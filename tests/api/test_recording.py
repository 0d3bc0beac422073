import io

import pytest

import histopick


def record(lab, run, epoch, **body):
    return lab.call("PUT", f"/runs/{run}/checkpoints/{epoch}", json=body)


def test_omitted_fields_are_kept_and_repeating_is_harmless(lab):
    run = lab.add_run()
    record(lab, run, 5, loss=4.2, metrics={"crc_f1": 0.9, "rankme": 80})
    for _ in range(2):
        record(lab, run, 5, metrics={"crc_f1": 0.1 + 0.2})
        record(lab, run, 0, metrics={"rankme": 70})
    assert lab.metrics(run) == {
        "epoch": [0, 5],
        "loss": [None, 4.2],
        "crc_f1": [None, 0.1 + 0.2],
        "rankme": [70, 80],
    }
    record(lab, run, 5, metrics={"crc_f1": None, "loss": None})
    assert list(lab.metrics(run)) == ["epoch", "rankme"]


def test_other_weights_for_a_known_epoch_need_replace(lab, run):
    lab.work()
    record(lab, run, 2, loss=1.0, metrics={"mine": 1})
    before = lab.metrics(run)
    other = lab.upload(lab.add_run("other"), 7)["weights"]
    assert "rewind" in lab.refusal(
        409, "PUT", f"/runs/{run}/checkpoints/2", json={"weights": other}
    )
    assert lab.metrics(run) == before

    record(lab, run, 2, weights=other, replace=True)
    after = lab.metrics(run)
    assert after["crc_f1"] == [before["crc_f1"][0], None]
    assert not {"mine", "loss"} & after.keys()
    assert [epoch for epoch, _ in lab.jobs("queued")] == [2]


def test_weights_download_as_they_were_sent(lab):
    path = f"/runs/{lab.add_run()}/checkpoints/3/weights"
    assert "replce" in lab.refusal(422, "PUT", f"{path}?replce=true", content=b"x")
    lab.refusal(404, "GET", path)
    lab.call("PUT", path, content=io.BytesIO(b"x" * 3_000_000))
    assert lab.call("GET", path).content == b"x" * 3_000_000


def test_roles_override_names_and_survive_an_export(lab, tmp_path):
    run = lab.add_run()
    for epoch, (mine, f1) in enumerate([(0.1, 0.9), (0.7, 0.1), (0.2, 0.2)]):
        metrics = {"mine": mine, "crc_f1": f1, "rankme": 1 + epoch / 3, "=1+1": 0}
        record(
            lab, run, epoch, metrics=metrics, roles={"mine": "segmentation", "crc_f1": "ignored"}
        )
    stored = lab.select(run)
    assert stored["picks"]["segmentation"]["epoch"] == 1
    assert stored["picks"]["classification"] is None

    (tmp_path / "export.csv").write_text(lab.call("GET", f"/runs/{run}/metrics.csv").text)
    assert (
        histopick.select(tmp_path / "export.csv").model_dump(mode="json")["picks"]
        == stored["picks"]
    )


def test_a_selection_never_changes(lab):
    run = lab.add_run()
    record(lab, run, 1, metrics={"crc_f1": 0.5, "rankme": 1})
    first = lab.select(run)
    record(lab, run, 2, metrics={"crc_f1": 0.9, "rankme": 2})
    assert lab.select(run)["picks"]["all_round"]["epoch"] == 2
    assert lab.call("GET", f"/selections/{first['id']}") == first
    detail = lab.refusal(422, "POST", "/selections", json={"run": run, "ignore": ["crc"]})
    assert "no benchmark" in detail


def test_an_import_joins_on_files_before_epochs(lab, run):
    files = ["C:\\runs\\ckpt\\Checkpoint0001.pth", "checkpoint0000.pth"]
    body = {"epochs": [1, 0], "files": files, "columns": {"bach_f1": [0.7, 0.6]}}
    assert lab.call("POST", f"/runs/{run}/metrics", json=body)["columns"] == {
        "bach_f1": "classification"
    }
    assert lab.metrics(run)["bach_f1"] == [0.6, 0.7]


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (422, {"epochs": [0, 1]}, "--epoch-offset 1"),
        (422, {"epochs": [1, 9]}, "no checkpoint at epoch 9"),
        (422, {"epochs": [1, 1]}, "same checkpoint"),
        (422, {"files": ["checkpoint0000.pth", "x.pth"]}, "x.pth matches 0 checkpoints"),
        (409, {"epochs": [1, 2], "columns": {"mine": [1, 2], "crc_f1": [1, 1]}}, "crc_f1"),
    ],
)
def test_a_refused_import_stores_nothing(lab, run, status, body, message):
    before = lab.metrics(run)
    body = {"columns": {"mine": [1, 2]}} | body
    assert message in lab.refusal(status, "POST", f"/runs/{run}/metrics", json=body)
    assert lab.metrics(run) == before


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (422, '{"los": 1}', "los: no such field"),
        (422, '{"loss": NaN}', "loss"),
        (422, '{"loss": true}', "loss"),
        (422, '{"metrics": {"a": 1.7e308}}', "metrics.a"),
        (422, '{"file": "../../x"}', "file"),
        (422, '{"metrics": {"a": Infinity}}', "metrics.a"),
        (422, '{"metrics": {"a\\u0000": 1}}', "control characters"),
        (422, '{"metrics": {"\\ud800": 1}}', "metrics"),
        (422, '{"metrics": {"%s": 1}}' % ("a" * 201), "limit of 200 characters"),
        (422, '{"weights": "../../etc/passwd"}', "weights"),
        (422, '{"weights": "%s"}' % ("0" * 64), "first, to /v1/uploads"),
        (422, '{"roles": {"typo": "rank"}}', "typo"),
        (422, "{", "JSON"),
        (409, '{"metrics": {"epoch": 1}}', "another name"),
        (413, '{"file": "%s"}' % ("a" * 2000), "HISTOPICK_MAX_JSON_BYTES"),
    ],
)
def test_bad_requests_get_a_problem_and_store_nothing(lab, set_limit, status, body, message):
    run = lab.add_run()
    set_limit("max_json_bytes", 1000)
    options = {"content": iter([body.encode()]), "headers": {"content-type": "application/json"}}
    assert message in lab.refusal(status, "PUT", f"/runs/{run}/checkpoints/1", **options)
    assert lab.metrics(run) == {"epoch": []}


def test_uploads_are_checked(lab, set_limit):
    assert "SHA-256" in lab.refusal(422, "PUT", f"/uploads/{'0' * 64}", content=b"other")
    set_limit("max_checkpoint_bytes", 3)
    lab.refusal(413, "PUT", f"/uploads/{'0' * 64}", content=iter([b"ab", b"cd"]))
    assert not lab.has("0" * 64)


def test_runs_are_named_paged_rewound_and_deleted(lab):
    ids = [lab.add_run(f"run {i}") for i in range(3)]
    lab.refusal(409, "POST", "/runs", json={"name": "run 0"})
    lab.refusal(422, "POST", "/runs", json={"name": "../run"})
    first = lab.call("GET", "/runs", params={"limit": 2})
    second = lab.call("GET", "/runs", params={"limit": 2, "after": first["next"]})
    assert [run["id"] for run in first["items"] + second["items"]] == ids
    assert second["next"] is None

    for epoch in (1, 2, 3):
        record(lab, ids[2], epoch, metrics={"a": epoch})
    lab.call("POST", f"/runs/{ids[2]}/rewind", json={"to": 2})
    assert lab.metrics(ids[2]) == {"epoch": [1, 2], "a": [1, 2]}
    lab.call("DELETE", f"/runs/{ids[2]}")
    assert lab.add_run("run 2") != ids[2]
    lab.refusal(404, "GET", f"/runs/{ids[2]}")


@pytest.mark.parametrize(
    ("query", "names"),
    [("sort=newest", "c%db_a"), ("sort=name", "%_abcd"), ("search=A", "a"), ("search=%25", "%")],
)
def test_runs_are_searched_and_sorted_across_pages(lab, query, names):
    for name in "a_bd%c":
        lab.add_run(name)
    found, after = "", -1
    while after is not None:
        page = lab.call("GET", f"/runs?{query}&limit=2&after={after}")
        found, after = found + "".join(run["name"] for run in page["items"]), page["next"]
    assert found == names


def test_a_list_by_name_does_not_start_over_when_its_cursor_is_deleted(lab):
    for name in "abc":
        lab.add_run(name)
    cursor = lab.call("GET", "/runs?sort=name&limit=2")["next"]
    lab.call("DELETE", f"/runs/{cursor}")
    assert "Start from the first" in lab.refusal(409, "GET", f"/runs?sort=name&after={cursor}")
