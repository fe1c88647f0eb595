"""The ids that keep one API key's sequences apart from another's. A stored format."""

from collections import OrderedDict
from hashlib import sha256

from ropeway.core.sequence import MAX_SEQUENCE_ID_CHARACTERS, SequenceId

# An id that fits a signed CORRID, of 32 or 64 bits, still does when it has been scrambled.
_ALL_BUT_SIGN_BITS = 0x7FFFFFFF_7FFFFFFF
_MAX_REMEMBERED = 4096


class PrivateIds:
    """Turns a client's own ids into private ones, which follow from its key's secret alone."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._mask = int.from_bytes(sha256(b"integer" + secret).digest()[:8]) & _ALL_BUT_SIGN_BITS
        self._cut_short = OrderedDict[str, str]()
        """The latest ids that lost their end to the tag, which `own` could not work out."""

    def private(self, own_id: SequenceId) -> SequenceId:
        if isinstance(own_id, int):
            return (own_id ^ self._mask) or own_id  # 0 means no sequence, so it trades places.
        if len(own_id) > MAX_SEQUENCE_ID_CHARACTERS:
            return own_id  # To be refused.
        tagged = self._tagged(own_id)
        private_id = tagged[:MAX_SEQUENCE_ID_CHARACTERS]
        if private_id != tagged:
            self._cut_short[private_id] = own_id
            self._cut_short.move_to_end(private_id)
            if len(self._cut_short) > _MAX_REMEMBERED:
                self._cut_short.popitem(last=False)
        return private_id

    def own(self, private_id: SequenceId) -> SequenceId | None:
        """The id of this key's that gives `private_id`, if there is one."""
        if isinstance(private_id, int):
            return self.private(private_id)
        own_id = private_id.partition(":")[2]
        return own_id if self._tagged(own_id) == private_id else self._cut_short.get(private_id)

    def _tagged(self, own_id: str) -> str:
        digest = sha256(b"string" + self._secret + own_id.encode(errors="surrogatepass"))
        return f"{digest.hexdigest()[:24]}:{own_id}"
