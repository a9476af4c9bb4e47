"""What is assumed for plugins and sets from version 0.1, which could not declare these things.

That version knew certain options by name. No other code in shiftplug does.
"""

from shiftplug._core.provenance import SetRecord, TrainingHints


def with_declarations(record: SetRecord) -> SetRecord:
    """`record`, with anything that its provider did not declare taken from its options."""
    options, training = record.get("options", {}), TrainingHints()
    if options.get("augment") == "dsa":
        training["augment"] = "dsa"
    if "flip" in options:
        training["flip"] = bool(options["flip"])
    assumed = SetRecord(
        training=training,
        speed_options=["chunk", "compile", "batched", "cuda_graphs"],
        loss_iterations=options.get("iterations", len(record.get("loss", []))),
    )
    return assumed | record
