"""`load_backbone`, on small networks that are made here."""

import json

import pytest
import timm
import torch
import torchvision
import transformers
from deployed_models import IMAGES, write_onnx
from torch import nn
from torch.testing import assert_close

from shiftplug import ShiftplugError, load_model
from shiftplug._models.backbone import load_backbones
from shiftplug.toolkit import load_backbone, tiny_backbone
from support import Net, assert_same, random_state, snapshot

TINY = "shiftplug.toolkit:tiny_backbone"
VIT = {"img_size": 16, "patch_size": 8, "embed_dim": 12, "depth": 1}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


class Gated(nn.Module):
    """Headless, but its last linear layer is as wide as its output, as in a squeeze-and-excitation block."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 3))

    def forward(self, images):
        return images.mean((2, 3)) * self.gate(images.mean((2, 3))).sigmoid()


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1), Function(lambda x: x / 3)])
def test_the_features_are_what_enters_the_head_and_the_users_module_is_left_alone(ending):
    network = Net().append(ending)
    before, state = snapshot(network), random_state()
    backbone = load_backbone(network, mean=0.5, std=0.25).train()
    features = backbone(IMAGES)
    assert (network.training, network[0].weight.requires_grad, random_state() == state) == (True, True, True)
    assert_same(snapshot(network), before)
    assert not any(each.training for each in backbone.modules())
    assert not any(each.requires_grad for each in backbone.parameters())
    assert_close(features, nn.Sequential(*list(network.eval())[:8])((IMAGES - 0.5) / 0.25))
    assert (backbone.name, backbone.width, json.loads(json.dumps(backbone.record))) == ("Net", 8, backbone.record)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x,
        lambda x: x.flatten(2).mT,
        lambda x: [x[:, :1], x],
        lambda x: {"pooler_output": x.mean((2, 3), keepdim=True), "last_hidden_state": 2 * x},
        lambda x: x.mean((2, 3)).squeeze(),
    ],
)
def test_a_module_without_a_head_gives_its_pooled_output(function):
    assert_close(load_backbone(Function(function))(IMAGES[:1]), IMAGES[:1].mean((2, 3)))


def test_a_layer_inside_is_not_taken_for_a_head_and_a_convolution_may_be_one():
    gated, pointwise = Gated(), nn.Sequential(nn.Conv2d(3, 5, 1), nn.ReLU())
    assert_close(load_backbone(gated)(IMAGES), gated(IMAGES))
    assert_close(load_backbone(pointwise)(IMAGES), pointwise(IMAGES).mean((2, 3)))
    as_squeezenet = pointwise.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    assert_close(load_backbone(as_squeezenet)(IMAGES), IMAGES.mean((2, 3)))


@pytest.mark.parametrize("classes", [0, 4])
def test_a_timm_module_brings_its_preprocessing(classes):
    network = timm.create_model("vit_tiny_patch16_224", num_classes=classes, **VIT).eval()
    backbone, images = load_backbone(network), torch.rand(2, 3, 16, 16)
    assert_close(backbone(images), network.forward_features(2 * images - 1)[:, 0])
    assert backbone.fit(images) is images
    assert load_backbone(network, size=24).fit(images).shape[2:] == (24, 24)
    assert network.patch_embed.img_size == (16, 16)


def test_a_librarys_model_takes_a_checkpoint_without_a_head(tmp_path):
    from_timm = timm.create_model("mobilenetv3_small_050", num_classes=0)
    from_torchvision = torchvision.models.shufflenet_v2_x0_5()
    from_torchvision.fc = nn.Identity()
    images = torch.rand(2, 3, 32, 32)
    for spec, network in (
        ("timm:mobilenetv3_small_050", from_timm),
        ("torchvision:shufflenet_v2_x0_5", from_torchvision),
    ):
        network(images)  # without its own statistics, BatchNorm would leave features of almost 0
        torch.save(network.state_dict(), tmp_path / "body.pt")
        backbone = load_backbone(spec, checkpoint=tmp_path / "body.pt", size=32, mean=0, std=1)
        assert_close(backbone(images), network.eval()(images), rtol=1e-4, atol=0)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("kind", ["ViTForImageClassification", "ViTModel"])
def test_a_hugging_face_model_gives_its_class_token_with_or_without_a_head(kind):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
    network = getattr(transformers, kind)(config, **{"add_pooling_layer": False} if kind == "ViTModel" else {}).eval()
    network.save_pretrained("owner/vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("owner/vit")
    backbone, images = load_backbone("owner/vit"), torch.rand(2, 3, 16, 16)
    assert_close(backbone(images), network.base_model(2 * images - 1).last_hidden_state[:, 0])
    assert (backbone.name, load_backbone(backbone, size=24)(images).shape) == ("hf:owner/vit", (2, 8))


def test_a_deployed_model_gives_its_outputs_and_has_no_gradients(tmp_path):
    model = load_model(write_onnx(tmp_path / "model.onnx"))
    for backbone in (load_backbone(tmp_path / "model.onnx"), load_backbone(model)):
        assert_close(backbone.embed(IMAGES), model(IMAGES))
        with pytest.raises(ShiftplugError, match="mine needs gradients, and there are none"):
            backbone.require_gradients("mine")


def test_an_exported_module_passes_gradients_and_a_detaching_one_is_refused():
    network = Net().eval()
    backbone = load_backbone(torch.export.export(network, (IMAGES,)).module())
    backbone.require_gradients()
    assert_close(backbone(IMAGES), network(IMAGES))
    assert (backbone.opaque, backbone(IMAGES).requires_grad) == (True, False)
    with pytest.raises(ShiftplugError, match="none pass through the backbone Function"):
        load_backbone(Function(torch.Tensor.detach)).require_gradients()


def test_any_size_and_channels_go_in_differentiably_even_if_loaded_in_inference_mode():
    with torch.inference_mode():
        backbone = load_backbone(TINY)
    grey = torch.rand(2, 1, 20, 50, requires_grad=True)
    assert_close(backbone(grey), backbone(backbone.fit(grey.expand(-1, 3, -1, -1))))
    gradient = torch.autograd.grad(backbone(grey).sum(), grey)[0]
    assert (gradient[..., 20:30].all(), gradient[..., :10].any()) == (True, False)  # the crop drops the ends

    one_channel = nn.Conv2d(1, 1, 1, bias=False)
    nn.init.ones_(one_channel.weight)
    red = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 2, 2)
    assert load_backbone(one_channel)(red).item() == pytest.approx(0.299)


def test_embed_is_forward_in_batches(monkeypatch):
    backbone, images, lengths = tiny_backbone(), torch.randint(256, (7, 3, 64, 64), dtype=torch.uint8), []
    expected = backbone(images / 255)
    monkeypatch.setattr("shiftplug._models.backbone._BATCH_PIXELS", 3 * 64 * 64)
    backbone.register_forward_pre_hook(lambda _, inputs: lengths.append(len(inputs[0])))
    assert_close(backbone.embed(images), expected)
    assert (lengths, backbone.embed(images[:0]).shape) == ([3, 3, 1], (0, 32))
    with pytest.raises(ShiftplugError, match="NaN or infinite"):
        load_backbone(Function(torch.log)).embed(torch.zeros(1, 3, 4, 4))


def test_several_are_a_sequence_or_text_with_commas(tmp_path):
    (file := tmp_path / "a,b.py").write_text("from support import Net")
    given = tiny_backbone(1)
    assert [each.width for each in load_backbones(f"{TINY}, support:Net")] == [32, 8]
    assert [each.width for each in load_backbones(f"{file}:Net")] == [8]
    assert load_backbones([given, TINY])[0] is given
    assert given.record["sha256"] != load_backbone(TINY).record["sha256"] == tiny_backbone().record["sha256"]


@pytest.mark.parametrize(
    ("specs", "keywords", "cause"),
    [
        ("timm:no_such", {}, "timm has no model 'no_such'"),
        ("resnet18", {}, "not a whole spec"),
        (f"{TINY},", {}, "an empty name"),
        (3, {}, "not int"),
        (None, {"size": 8}, "but no backbone"),
        ([TINY, TINY], {"checkpoint": "x.pt"}, "fits one backbone"),
        (TINY, {"std": 0}, "std must be above 0"),
        (Function(str), {}, "must return floats"),
        (nn.Sequential(nn.Flatten(), nn.Linear(75, 2)), {}, "fails on images of 3 x 32 x 32.*backbone_size"),
    ],
)
def test_a_wrong_backbone_is_refused_with_its_cause(specs, keywords, cause):
    with pytest.raises(ShiftplugError, match=cause):
        load_backbones(specs, **keywords)


@pytest.mark.parametrize("sides", [(16, 16), (28, 19), (3, 3)])
def test_the_tiny_backbone_pools_any_size_to_quarters(sides):
    layers, images = tiny_backbone(size=None).network, torch.rand(2, 3, *sides)
    torch.testing.assert_close(layers(images), nn.functional.adaptive_avg_pool2d(layers[:4](images), 2).flatten(1))
