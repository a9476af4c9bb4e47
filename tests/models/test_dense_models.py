"""Segmenters and detectors from transformers, torchvision and deployed files. All are made here."""

import json
import pickle
import warnings
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from torch.testing import assert_close

from dense_nets import scenes, segmenter
from shiftplug import ShiftplugError, adapt, load_model
from shiftplug._models.tasks import SEGMENTATION

LABELS = {0: "N/A", 1: "cat", 2: "N/A", 3: "dog"}
SHAPES = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
SMALL = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
KEEPS_ASPECT = {"size": {"shortest_edge": 64, "longest_edge": 100}}
BLOCKS = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}


def resnet(*stages):
    return {"backbone_config": transformers.ResNetConfig(**SHAPES, out_indices=list(stages))}


KINDS = {
    "Detr": ("ObjectDetection", SMALL | resnet(4) | {"num_queries": 5}, KEEPS_ASPECT),
    "ConditionalDetr": ("ObjectDetection", SMALL | resnet(4) | {"num_queries": 5}, KEEPS_ASPECT),
    "Yolos": ("ObjectDetection", VIT | {"image_size": [64, 64], "num_detection_tokens": 5}, KEEPS_ASPECT),
    "Segformer": ("SemanticSegmentation", BLOCKS, {"size": {"height": 64, "width": 32}}),
    "Mask2Former": (
        "UniversalSegmentation",
        resnet(1, 2, 3, 4)
        | dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim"], 32)
        | {"encoder_layers": 1, "decoder_layers": 2, "dim_feedforward": 8, "num_queries": 5},
        KEEPS_ASPECT,
    ),
}


def save(folder, kind, labels=LABELS):
    head, shape, reading = KINDS[kind]
    torch.manual_seed(0)
    network = getattr(transformers, f"{kind}For{head}")(
        getattr(transformers, f"{kind}Config")(**shape, id2label=labels)
    )
    network.eval().save_pretrained(folder)
    processor = getattr(transformers, f"{kind}ImageProcessor")(**reading)
    processor.save_pretrained(folder)
    return network, processor


def picture(size):
    return Image.fromarray(np.uint8(255 * scenes(1, size)[0][0].permute(1, 2, 0)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_hugging_face_model_gets_its_processors_pixels_and_predicts_as_it_does(tmp_path, kind):
    (network, processor), model, given = save(tmp_path, kind), load_model(f"hf:{tmp_path}"), []
    model.network.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    assert model.classes == list(LABELS.values())
    assert model.preprocessing.size == ((64, 32) if kind == "Segformer" else None)
    for size in [(50, 71), (180, 70)]:
        images = model.preprocess(picture(size))[None].requires_grad_()
        ours, pixels = model(images), processor(picture(size), return_tensors="pt")["pixel_values"]
        assert_close(given[-1], pixels, atol=0.02, rtol=0)  # the processor rounds to bytes
        output = network(given[-1])
        if model.task.name == "detection":
            (theirs,) = processor.post_process_object_detection(output, threshold=0, target_sizes=[size])
            assert_close(ours[0], {key: value[:5] for key, value in theirs.items()})
        else:
            assert ours.shape == (1, 4, pixels.shape[2] // 4, pixels.shape[3] // 4)
        (ours[0]["scores"] if model.task.name == "detection" else ours).sum().backward()
        assert images.grad.abs().sum() > 0


def test_a_stated_size_is_the_networks_own_and_squashes_the_whole_frame(tmp_path):
    save(tmp_path, "Detr")
    model, given = pickle.loads(pickle.dumps(load_model(f"hf:{tmp_path}", size=(32, 32)))), []
    model.network.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    frame = np.zeros((32, 128, 3), np.uint8)
    frame[:, :8] = 255
    model(pixels := model.preprocess(frame)[None])
    assert (given[0].shape, pixels[0, 0, 0, 0].item()) == ((1, 3, 32, 32), 1)
    with pytest.raises(ShiftplugError, match="is a model for detection; leave out the task"):
        load_model(f"hf:{tmp_path}", task="segmentation")


@pytest.mark.parametrize("kind", ["Detr", "Segformer"])
@pytest.mark.parametrize("file", ["model.safetensors", "state.pt"])
def test_a_hugging_face_checkpoint_brings_its_number_of_classes(tmp_path, kind, file):
    tuned, _ = save(tmp_path / "tuned", kind, dict(enumerate("abcdef")))
    torch.save({f"net.{key}": value for key, value in tuned.state_dict().items()}, tmp_path / "tuned/state.pt")
    save(tmp_path / "base", kind)
    model, images = load_model(f"hf:{tmp_path / 'base'}", checkpoint=tmp_path / "tuned" / file), scenes(2)[0]
    assert_close(model(images), load_model(f"hf:{tmp_path / 'tuned'}")(images))
    assert model.classes is None


@pytest.mark.parametrize("classes", [21, 2])
def test_a_torchvision_segmenter_is_fed_as_torchvision_feeds_it(tmp_path, classes):
    name, images = "lraspp_mobilenet_v3_large", scenes(1, (64, 66))[0]
    network = torchvision.models.get_model(name, weights_backbone=None, num_classes=classes).eval()
    torch.save(network.state_dict(), tmp_path / "mine.pt")
    model, given = load_model(f"torchvision:{name}", checkpoint=tmp_path / "mine.pt"), []
    model.network.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    transform = torchvision.models.get_model_weights(name).DEFAULT.transforms(resize_size=520 if classes == 21 else 64)
    with torch.no_grad():
        assert_close(model(images), network(given[0])["out"])
    assert_close(given[0], transform(images), atol=1e-4, rtol=0)
    assert (model.task.name, model.classes and model.classes[1]) == (
        "segmentation",
        "aeroplane" * (classes == 21) or None,
    )


def test_a_torchvision_detector_takes_its_classes_and_its_frozen_layers_from_the_checkpoint(tmp_path):
    name, images = "fasterrcnn_mobilenet_v3_large_320_fpn", scenes(1, (64, 96))[0]
    torch.manual_seed(0)
    shape = {"weights_backbone": None, "num_classes": 3, "min_size": 64, "max_size": 96}
    network = torchvision.models.get_model(name, **shape)
    for _ in range(30):  # until its statistics fit, so that the boxes' scores differ
        network.backbone(images)
    torch.save({k: v for k, v in network.state_dict().items() if "num_batches" not in k}, tmp_path / "mine.pt")
    model = load_model(f"torchvision:{name}", checkpoint=tmp_path / "mine.pt", size=(64, 96), classes={2: "b", 1: "a"})
    with torch.no_grad():
        ours, theirs = model(images)[0], network.eval()(images)[0]
    assert len(ours["boxes"]) > 2
    assert_close([ours[key][:2] for key in theirs], [value[:2] for value in theirs.values()], atol=0.01, rtol=0)
    assert model.classes == ["N/A", "a", "b"]
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())


@pytest.mark.parametrize(
    "text", ["1: cat\n3: dog", json.dumps({"categories": [{"id": 3, "name": "dog"}, {"id": 1, "name": "cat"}]})]
)
def test_a_detectors_class_names_stay_at_their_ids(tmp_path, text):
    (tmp_path / "names").write_text(text)
    assert load_model("dense_nets:detector", classes=tmp_path / "names").classes == list(LABELS.values())


def test_a_users_segmenter_is_checked_against_its_classes_and_never_cropped():
    with pytest.raises(ShiftplugError, match="2 names, but the model has 3 outputs"):
        load_model("dense_nets:segmenter", classes=["a", "b"])
    model, frame = load_model("dense_nets:segmenter", size=8), picture((32, 96))
    assert_close(model.preprocess(frame), model.preprocess(frame.resize((8, 8), Image.Resampling.BILINEAR)))


class Ended(nn.Module):
    def __init__(self, classes, ending, nhwc=False):
        super().__init__()
        self.network, self.ending, self.nhwc = segmenter(classes, stride=2), ending, nhwc

    def forward(self, images):
        images = images.permute(0, 3, 1, 2) if self.nhwc else images
        scores = self.ending(self.network(images))
        return scores.permute(0, 2, 3, 1) if self.nhwc else scores


def write(network, path, images):
    with warnings.catch_warnings(action="ignore"):
        if path.suffix == ".onnx":
            torch.onnx.export(network.eval(), (images[:1],), path, dynamo=False)
        elif path.suffix == ".pt2":
            torch.export.save(torch.export.export(network.eval(), (images[:2],)), path)
        else:
            torch.jit.trace(network.eval(), images).save(path)
    return path


@pytest.mark.filterwarnings("ignore:.*can run code")
@pytest.mark.parametrize("suffix", [".onnx", ".pt2", ".pt"])
@pytest.mark.parametrize(
    ("classes", "ending", "name"),
    [
        (3, nn.Identity(), "logits"),
        (3, nn.Sequential(nn.Softmax(1), nn.Upsample(scale_factor=2, mode="bilinear")), "softmax"),
        (1, nn.Sigmoid(), "sigmoid"),
    ],
)
def test_a_deployed_segmenter_is_a_black_box_and_its_ending_is_found(tmp_path, suffix, classes, ending, name):
    network, images = Ended(classes, ending), scenes(3)[0]
    model = load_model(write(network, tmp_path / f"model{suffix}", images))
    method = adapt("source", model)
    assert_close(method(images), network(images), atol=1e-4, rtol=1e-4)
    assert (model.opaque, method.model.task.name, method.model.output_form.ending) == (True, "segmentation", name)


def test_a_graph_may_have_its_classes_last_but_no_argmax(tmp_path):
    images = scenes(2)[0]
    model = load_model(write(Ended(3, nn.Identity(), True), tmp_path / "a.onnx", images.permute(0, 2, 3, 1)))
    assert_close(model(images), segmenter(stride=2)(images), atol=1e-4, rtol=1e-4)
    assert model.preprocessing.crop_mode == "squash"
    with pytest.raises(ShiftplugError, match="before the argmax"):
        load_model(write(Ended(3, lambda logits: logits.argmax(1)), tmp_path / "b.onnx", images))


@pytest.mark.parametrize("kind", ["Detr", "Yolos", "Mask2Former"])
@pytest.mark.parametrize("size", [(40, 160), (96, 48)])
def test_a_letterboxed_frame_is_not_stretched_and_its_output_maps_back(tmp_path, kind, size):
    network, _ = save(tmp_path, kind)
    processor = transformers.DetrImageProcessor(
        size={"max_height": 64, "max_width": 64}, pad_size={"height": 64, "width": 64}
    )
    processor.save_pretrained(tmp_path)
    model, given = load_model(f"hf:{tmp_path}"), []
    model.network.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    ours, inputs = model(model.preprocess(picture(size))[None]), processor(picture(size), return_tensors="pt")
    assert_close(given[0], inputs["pixel_values"], atol=0.02, rtol=0)
    output = network(given[0], inputs["pixel_mask"]) if kind == "Detr" else network(given[0])
    side = max(size)  # the padded square, in the frame's pixels
    if kind != "Mask2Former":
        whole = size if kind == "Detr" else (side, side)  # only DETR knows where the padding is
        (theirs,) = processor.post_process_object_detection(output, threshold=0, target_sizes=[whole])
        assert_close(ours[0], theirs, atol=1e-3, rtol=0)
    else:
        whole = SEGMENTATION.read(output, given[0], network)
        enlarged = nn.functional.interpolate(whole, (16 * side // size[0], 16 * side // size[1]), mode="bilinear")
        assert_close(ours, enlarged[..., :16, :16])


@pytest.mark.parametrize("key", ["do_reduce_labels", "reduce_labels", "neither"])
def test_a_processor_says_whether_masks_count_from_one(tmp_path, key):
    save(tmp_path, "Segformer")
    config = tmp_path / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: True}))
    assert load_model(f"hf:{tmp_path}").reduces_labels == (key != "neither")


def test_a_large_mask_is_enlarged_one_class_at_a_time(monkeypatch):
    logits = 10.0 * (torch.arange(7).view(7, 1, 1) == torch.tensor([[6, 0, 3]]))[None]
    logits[:, 1], sizes, interpolate = -torch.inf, [], nn.functional.interpolate
    monkeypatch.setattr(
        nn.functional, "interpolate", lambda x, *a, **k: sizes.append(x.shape[1]) or interpolate(x, *a, **k)
    )
    assert SEGMENTATION.predictions(logits, (4, 12)).tolist() == [[[6] * 4 + [0] * 4 + [3] * 4] * 4]
    assert sizes == [1] * 7
    monkeypatch.setattr(nn.functional, "interpolate", Mock(side_effect=MemoryError))
    with pytest.raises(ShiftplugError, match="its frame's own size, 4 x 12"):
        SEGMENTATION.predictions(logits, (4, 12))
