"""The secret that marks a control token in a rendered prompt as ours, and not a client's text."""

import secrets

_YI_SYLLABLES = range(0xA000, 0xA48C)

STAMP = "".join(chr(secrets.choice(_YI_SYLLABLES)) for _ in range(8))
"""80 random bits, in letters that no change of case, normalization or `repr` alters."""
