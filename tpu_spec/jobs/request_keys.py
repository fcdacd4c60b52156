"""What becomes of a request's key that has no use here. None is passed over in silence."""

import difflib
import warnings
from collections.abc import Collection, Iterable

_OWN_DATA = 'Your own data can go under the line\'s "id".'


def refuse_unknown(names: Iterable[str], known: Collection[str], where: str = "") -> None:
    """`where` is the path of a nested object, as in "messages[0]"."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name[:100].lower(), known, n=1, cutoff=0.8)
            remedy = f"Did you mean {close[0]!r}?" if close else _OWN_DATA
            raise ValueError(f"The field {name!r}{f' of {where}' if where else ''} is not known. {remedy}")


def warn_unused(what: str) -> None:
    """For what vLLM accepts and leaves out of the prompt. Python shows each such warning once."""
    warnings.warn(f"{what} does not reach the model, as in vLLM.", stacklevel=1)
