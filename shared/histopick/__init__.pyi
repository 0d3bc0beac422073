from . import encoders as encoders
from . import integrations as integrations
from . import miso as miso
from . import plugins as plugins
from . import rank as rank
from . import scores as scores
from .client import Client as Client
from .client import Run as Run
from .errors import HistopickError as HistopickError
from .errors import InputError as InputError
from .selection.budget import suggest as suggest
from .workflows.comparison import compare as compare
from .workflows.evaluation import evaluate as evaluate
from .workflows.exporting import export as export
from .workflows.measuring import measure as measure
from .workflows.reporting import report as report
from .workflows.selection import explain as explain
from .workflows.selection import select as select

__version__: str
