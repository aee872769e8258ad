"""What `method=` may be: a name, a settings object or a guide."""

from collections.abc import Callable, Iterable
from typing import Any

from ..settings import check_choice, check_part, registered_classes
from .corrected import CorrectedLaplace
from .guides import as_method
from .laplace import Laplace
from .low_rank import LowRankLaplace
from .map import MAP
from .method import Method
from .nuts import NUTS
from .svgd import SVGD
from .vi import VI

MethodLike = str | Method | Callable[..., Any]

_METHODS = (MAP, VI, SVGD, NUTS, Laplace, CorrectedLaplace, LowRankLaplace)


def named_methods() -> dict[str, Callable[[], Method]]:
    """The library's methods, and those registered under a name of their own."""
    ours: dict[str, Callable[[], Method]] = {each.name: each for each in _METHODS}
    own = {each.name: each for each in registered_classes(Method) if "name" in vars(each)}
    return ours | own | ours


def method_named(method: MethodLike, preferred: Iterable[Method] = ()) -> Method:
    """A settings object as it is; a name as the `preferred` settings of that name, if any."""
    if isinstance(method, type) and issubclass(method, Method):
        check_part("method", method, Method, "SVGD()")
    if isinstance(method, Method):
        return method
    if callable(method):
        return as_method(method)
    known, usual = named_methods(), {each.name: each for each in preferred}
    check_choice("method", method, [*{**known, **usual}])
    return usual.get(method) or known[method]()
