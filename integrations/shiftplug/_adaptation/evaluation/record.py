"""What a run's record says of the code, the files and the state behind it, so that unlike runs can be told apart."""

from torch import Tensor, nn

from shiftplug._core.fingerprints import code_fingerprint, content_fingerprint, key_digest
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import registry
from shiftplug._models.classifier import Classifier
from shiftplug._models.fingerprint import hidden_fingerprint


def hashes_of(method: nn.Module) -> dict[str, str]:
    """Take them before the run: an edit during it does not reach the code that is running."""
    record = getattr(method, "provenance", {})
    full_name = f"{record.get('owner', '').partition(' ')[0]}:{record.get('method')}"
    entries = [entry for entry in registry().entries if (entry.kind, entry.full_name) == ("method", full_name)]
    declared = list_options(entries[0].options) if entries else {}
    options = record.get("options", {}).items()
    texts = {name: value for name, value in options if name not in declared or declared[name].takes_text}
    models = [each for each in method.modules() if isinstance(each, Classifier)][:1]
    hashes = {
        "code": code_fingerprint(type(method), *entries),
        "model code": code_fingerprint(*(model.source["spec"] for model in models)),
        "files": key_digest([content_fingerprint(texts), *map(hidden_fingerprint, models)]),
    }
    return hashes | ({"state": state_hash(method)} if getattr(method, "batches", 0) else {})


def state_hash(method: nn.Module) -> str:
    return key_digest(content_fingerprint([each for each in method.state_dict().values() if isinstance(each, Tensor)]))
