import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shiftplug._condensation.networks import augment as _dsa
from shiftplug.toolkit import draw_dsa, may_flip, seeded

SIZE = torch.tensor([16, 8])  # width, then height


def test_colour_by_hand(monkeypatch):
    draws = iter([0.5, 2.0, 0.5])  # brightness, saturation, contrast
    monkeypatch.setattr(_dsa, "uniform", lambda *_: torch.tensor([next(draws)]))
    image = torch.tensor([[0.0, 3.0], [1.0, 3.0], [2.0, 3.0]]).view(1, 3, 1, 2)
    # Brighter: (0.5, 1.5, 2.5) and 3.5. Saturated: (-0.5, 1.5, 3.5) and 3.5. Then half-way to their mean, 2.5.
    assert _dsa._colour(1, SIZE)(image).view(3, 2).tolist() == [[1.0, 3.0], [2.0, 3.0], [3.0, 3.0]]


def test_translation_moves_whole_pixels_by_up_to_an_eighth():
    dots = torch.zeros(400, 1, 8, 16)
    dots[:, 0, 4, 8] = 1
    moved = _dsa._translation(400, SIZE)(dots)
    places = (moved[:, 0] > 0.999).nonzero()
    assert len(places) == 400
    assert {tuple(place) for place in places[:, 1:].tolist()} == {(y, x) for y in (3, 4, 5) for x in range(6, 11)}


def test_cutout_is_half_of_each_side_and_may_hang_over():
    holes = _dsa._cutout(400, SIZE)(torch.ones(400, 1, 8, 16))[:, 0] == 0
    assert set(holes.any(2).sum(1).tolist()) == {2, 3, 4}
    assert set(holes.any(1).sum(1).tolist()) == {4, 5, 6, 7, 8}


def test_scale_and_rotation_keep_their_limits():
    ramps = (torch.arange(16.0) - 7.5).expand(300, 1, 16, 16)
    slopes = _dsa._scale(300, SIZE)(ramps).diff()[:, 0, 8, 7]
    assert (float(slopes.min()), float(slopes.max())) == pytest.approx((1 / 1.2, 1.2), abs=0.01)
    degrees = _dsa._rotation(300, SIZE)(ramps).diff(dim=2)[:, 0, 7, 8].asin().rad2deg()
    assert (float(degrees.min()), float(degrees.max())) == pytest.approx((-15, 15), abs=0.5)


@given(st.integers(0, 2**31), st.sampled_from([1, 3]), st.integers(2, 9), st.integers(2, 9))
def test_one_draw_treats_every_batch_alike_and_is_differentiable(seed, channels, height, width):
    with seeded(seed):
        augment = draw_dsa((channels, height, width))
        images = torch.randn(4, channels, height, width, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(augment(images)[2:3], augment(images[2:3]))
    assert torch.autograd.gradcheck(augment, images, fast_mode=True)


def test_digits_are_never_mirrored():
    image = torch.randn(1, 1, 8, 8)
    mirrored = [
        any(torch.equal(draw_dsa((1, 8, 8), flip=flip)(image), image.flip(3)) for _ in range(100))
        for flip in (True, False)
    ]
    assert mirrored == [True, False]
    assert (may_flip(["cat", "7"]), may_flip(["0", "1", "7"])) == (True, False)
