"""Who may share cached work. A request's speed and counts show what was cached for its scope."""

import hashlib
import itertools

from tpu_spec.proposers.interface import SCOPE_WORDS


class Scopes:
    """Names each scope by a keyed hash, so that no client can work out where another's entries lie.

    Attributes:
        owner: the scope of `generate` and `stream`, which no `cache_salt` names.
    """

    def __init__(self, secret: bytes) -> None:  # the same on every host
        self._secret, self._serial_numbers = secret, itertools.count()
        self.owner = self._named("owner")

    def of_salt(self, cache_salt: str | None) -> bytes | None:
        if cache_salt is None:
            return None
        if not isinstance(cache_salt, str) or not cache_salt:
            raise ValueError(f"cache_salt must be a non-empty string or None, not {cache_salt!r:.80}.")
        return self._named(f"salt {cache_salt}")

    def new_private(self) -> bytes:
        return self._named(f"private {next(self._serial_numbers)}")

    def new_seed(self) -> int:
        """Outputs show their seeds, so no number of them may tell a client what another request gets."""
        return int.from_bytes(self.new_private()[:8], "little")

    def _named(self, name: str) -> bytes:
        data = name.encode(errors="surrogatepass")
        return hashlib.blake2b(data, key=self._secret, digest_size=4 * SCOPE_WORDS).digest()
