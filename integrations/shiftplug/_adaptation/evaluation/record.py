"""What a run's record says of the code, the files and the state behind it, so that unlike runs can be told apart."""

from torch import Tensor, nn

from shiftplug._core.fingerprints import code_fingerprint, content_fingerprint, key_digest
from shiftplug._core.plugins.registry import registry


def hashes_of(method: nn.Module) -> dict[str, str]:
    """Take them before the run: an edit during it does not reach the code that is running."""
    record = getattr(method, "provenance", {})
    name = f"{record.get('owner', '').partition(' ')[0]}:{record.get('method')}"
    entries = [entry for entry in registry().entries if (entry.kind, entry.full_name) == ("method", name)]
    hashes = {
        "code": code_fingerprint(type(method), *entries),
        "model code": code_fingerprint(record.get("model", {}).get("spec", "")),
        "options": key_digest(content_fingerprint(record.get("nondefault", {}))),
    }
    return hashes | ({"state": state_hash(method)} if getattr(method, "batches", 0) else {})


def state_hash(method: nn.Module) -> str:
    return key_digest(content_fingerprint([each for each in method.state_dict().values() if isinstance(each, Tensor)]))
