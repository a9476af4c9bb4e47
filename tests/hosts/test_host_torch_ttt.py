import importlib

import pytest
import torch
from torch import nn

import dense_nets
import shiftplug
from support import METHODS, assert_same, batches, drifting, evaluated, host, snippets, taught

ours = host("torch_ttt")


@pytest.fixture
def engine(example):
    importlib.reload(ours)  # the example is installed after the import
    return ours.EngineRegistry.get_engine


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_an_engine_gives_the_error_of_evaluate(name, mode, engine):
    model, domains = drifting()
    (report, expected), built = (
        evaluated(name, model, domains),
        engine(f"shiftplug:{name}" if name in ("tent", "eata", "deyo") else name)(model),
    )
    taught(built.method, domains["dim"][0])
    with mode():
        logits = {key: [built(batch)[0] for batch in images.split(8)] for key, (images, _) in domains.items()}
    errors = {key: 4 * int((torch.cat(logits[key]).argmax(1) != domains[key][1]).sum()) for key in domains}
    assert errors == pytest.approx(report.errors)
    assert_same([*logits["dim"], *logits["noisy"]], expected)


def test_its_own_names_stay_its_own(engine):
    assert engine("tent").__name__ == "TentEngine"


def test_options_and_resets_reach_the_method(engine, model):
    built, (images,) = engine("vdp")(model, {"lr": 0.5}, size=3, seed=2).eval(), batches(1)
    assert built.method.provenance["options"].items() >= {"lr": 0.5, "size": 3}.items()
    first, second = built(images), built(images)
    built.reset()
    assert_same(built(images), first)
    assert not torch.equal(first[0], second[0])
    with pytest.raises(ValueError, match="unknown option 'num_steps'"):
        engine("vdp")(model, {"num_steps": 3})


def test_its_training_loop_trains_the_model_that_is_then_adapted(engine, model):
    built, (images,) = engine("tint")(model), batches(1)
    before, sgd = built(images)[0], torch.optim.SGD(built.parameters(), 0.5)
    logits, loss = built.train()(images)
    (nn.functional.cross_entropy(logits, torch.arange(6) % 3) + loss).backward()
    sgd.step()
    after = built.eval()(images)[0]
    assert_same(after, shiftplug.adapt("tint", model)(images))
    assert not torch.equal(after, before)


def test_the_manuals_snippet(model):
    exec(*snippets("hosts.md", "torch-ttt"), scope := {"model": model, "images": batches(1)[0]})
    assert scope["logits"].shape == (6, 3)


@pytest.mark.parametrize("build", [dense_nets.segmenter, dense_nets.detector])
def test_an_engine_predicts_with_masks_or_boxes(build, engine):
    images, built = dense_nets.scenes(2)[0], engine("source")(build())
    for mode in (False, True):
        built.training = mode
        torch.testing.assert_close(built(images), (build()(images), torch.zeros(())))
