"""What the engine needs of a grammar library."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Grammar(Protocol):
    """One request's place in its grammar. It runs on the host, so its batch makes one step per call."""

    def fill_bitmasks(self, draft_token_ids: Sequence[int], bitmasks: np.ndarray) -> None:
        """Writes into row i of `bitmasks`, i32[drafts + 1, V / 32], what may follow the first i drafts.

        Rows after a draft that the grammar forbids are never reached. The grammar's place must not change.
        """

    def accept(self, token_ids: Sequence[int]) -> None:
        """Moves past tokens that were emitted."""
