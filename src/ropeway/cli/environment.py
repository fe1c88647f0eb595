"""The `ROPEWAY_*` variables that stand for no flag: Ropeway's own, Kubernetes's, and mistakes."""

import logging
import os
import re
from collections.abc import Iterable

logger = logging.getLogger(__name__)

PREFIX = "ROPEWAY"
WITHOUT_A_FLAG = {
    "ROPEWAY_MODEL": "MODEL, for `ropeway serve`.",
    "ROPEWAY_CACHE_DIR": "The folder for quantized and packed copies.  [default: ~/.cache/ropeway]",
    "ROPEWAY_PACKED_CACHE_GB": "The most that packed copies take, in GB. 0 is none.  [default: 20]",
    "ROPEWAY_INSTRUCTION_SET": "The kernels to use, such as avx2.  [default: the CPU's best]",
}
# Kubernetes gives a pod these for every Service whose name is ropeway, or starts so.
_SERVICE_LINK = r".*_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)"


def drop_service_links() -> None:
    """Kubernetes also sets ROPEWAY_PORT=tcp://..., or ROPEWAY_GRPC_PORT, which are flags' names."""
    for name in _ours():
        if name.endswith("_PORT") and re.match("(tcp|udp|sctp)://", os.environ[name]):
            del os.environ[name]


def warn_of_unknown(parameter_names: Iterable[str]) -> None:
    """Never with the value, which may be a key."""
    known = {f"{PREFIX}_{name.upper()}" for name in parameter_names} | WITHOUT_A_FLAG.keys()
    for name in sorted(set(_ours()) - known):
        if not re.fullmatch(_SERVICE_LINK, name):
            from difflib import get_close_matches

            [nearest] = get_close_matches(name.upper(), known, n=1, cutoff=0)
            logger.warning("The variable %a has no effect. The nearest name is %s", name, nearest)


def _ours() -> list[str]:
    return [name for name in os.environ if name.startswith(f"{PREFIX}_")]
