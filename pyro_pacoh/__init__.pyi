from .errors import FitError as FitError
from .errors import FormatError as FormatError
from .errors import InputError as InputError
from .errors import ModelError as ModelError
from .errors import PacohError as PacohError
from .errors import PacohWarning as PacohWarning
