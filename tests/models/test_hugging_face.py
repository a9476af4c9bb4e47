"""`hf:` models, from folders that are made here."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers
from deployed_models import IMAGES, linear, write_onnx
from PIL import Image
from torch.testing import assert_close

from shiftplug import ShiftplugError, adapt, load_model
from shiftplug._models.class_names import imagenet_names

PROCESSORS = {
    "ConvNext": {"size": {"shortest_edge": 32}, "crop_pct": 0.875, "image_mean": [0.4, 0.5, 0.6]},
    "ViT": {"size": {"height": 32, "width": 24}},
    "DeiT": {"size": {"height": 37, "width": 37}, "crop_size": {"height": 32, "width": 32}},
    "MobileViT": {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}},  # BGR
}


def save(folder, processor="ConvNext", labels=("cat", "dog", "eel"), kind="ResNetForImageClassification"):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(labels)))
    network = getattr(transformers, kind)(config).eval()
    network.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(**PROCESSORS[processor]).save_pretrained(folder)
    return network


@pytest.mark.parametrize("kind", PROCESSORS)
def test_the_network_gets_what_its_processor_gives(tmp_path, kind):
    network, model = save(tmp_path, kind), load_model(f"hf:{tmp_path}")
    processor, given = transformers.AutoImageProcessor.from_pretrained(tmp_path), []
    model.network.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    for sides in [(50, 71), (93, 40), (20, 20)]:
        image = Image.fromarray(np.random.default_rng(1).integers(256, size=(*sides, 3), dtype=np.uint8))
        pixels, logits = processor(image, return_tensors="pt")["pixel_values"], model(model.preprocess(image)[None])
        assert_close((given[-1], logits), (pixels, network(pixels).logits))
    assert (model.classes, model.class_ids, model.opaque) == (["cat", "dog", "eel"], None, False)
    assert adapt("tent", model)(model.preprocessing.resize(IMAGES)).shape == (5, 3)


def test_only_imagenet_names_get_wnids(tmp_path):
    names = imagenet_names(1000).names
    save(tmp_path, labels=[f"{name}, a synonym" for name in names])
    assert load_model(f"hf:{tmp_path}").class_ids[0] == "n01440764"
    save(tmp_path, labels=names[::-1])
    assert load_model(f"hf:{tmp_path}").class_ids is None
    save(tmp_path, labels=["LABEL_0", "LABEL_1"])
    assert load_model(f"hf:{tmp_path}").classes is None


def test_a_checkpoint_replaces_the_weights_and_the_number_of_classes(tmp_path):
    torch.save(save(tmp_path / "tuned", labels="ab").state_dict(), tmp_path / "tuned.pt")
    save(tmp_path / "base")
    model = load_model(f"hf:{tmp_path / 'base'}", checkpoint=tmp_path / "tuned.pt")
    assert_close(model(IMAGES), load_model(f"hf:{tmp_path / 'tuned'}")(IMAGES))
    assert model.classes is None


def test_an_onnx_export_reads_the_files_beside_it(tmp_path):
    save(tmp_path, "ViT")
    model = load_model(write_onnx(tmp_path / "onnx" / "model.onnx", name="pixel_values"))
    assert (model.classes, model.preprocessing.size) == (["cat", "dog", "eel"], (8, 8))
    assert_close(model(IMAGES), linear((IMAGES - 0.5) / 0.5))
    transformers.SegformerImageProcessor(do_reduce_labels=True).save_pretrained(tmp_path)
    assert (model.reduces_labels, load_model(tmp_path / "onnx" / "model.onnx").reduces_labels) == (False, True)


def test_code_in_the_folder_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(ShiftplugError, match="needs code from its repository, which is never run"):
        load_model(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_refusals(tmp_path, monkeypatch):
    save(tmp_path, kind="ResNetModel")
    with pytest.raises(ShiftplugError, match="has no weights for classifier"):
        load_model(f"hf:{tmp_path}")
    with pytest.raises(ShiftplugError, match="write hf:"):
        load_model(tmp_path)
    with pytest.raises(ShiftplugError, match="is not a folder"):
        load_model(f"hf:{tmp_path / 'absent'}")
    monkeypatch.delitem(sys.modules, "shiftplug._models.hugging_face")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ShiftplugError, match=r"shiftplug\[hf\]"):
        load_model(f"hf:{tmp_path}")


def test_an_adapters_folder_is_refused_even_beside_whole_weights(tmp_path):
    save(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(ShiftplugError, match=r"is a PEFT adapter.*merge_and_unload"):
        load_model(f"hf:{tmp_path}")


def test_a_processor_whose_crop_is_unknown_is_refused(tmp_path):
    save(tmp_path)
    transformers.DonutImageProcessor(size={"height": 48, "width": 32}).save_pretrained(tmp_path)
    with pytest.raises(ShiftplugError, match="crops or pads images in a way that is not known"):
        load_model(f"hf:{tmp_path}")
