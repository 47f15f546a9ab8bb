"""What `fit` gains, and that it does no harm, on simulated places."""

import random

import pytest
import torch
import torch.nn.functional as F
from toys import assert_same_state
from worlds import CLASSES, WIDTH, joined, model, nll, scan, scans

import gmm_nig
from gmm_nig import GMMNIGHead, HeadConfig
from gmm_nig import formulas as f
from gmm_nig.fitting.fit import read
from gmm_nig.fitting.places import find_places

X, LABELS = joined(scans(range(50, 62), 1))


def fitted(batches, network=None, **options):
    uq = gmm_nig.wrap(network or model(), **options)
    return uq, uq.fit(batches, progress=False)


@pytest.fixture(scope="module")
def many():
    return fitted(scans(range(12)))


def test_neighbourhoods_beat_a_temperature_and_biases_at_new_places(many):
    x, labels = joined(scans(range(12)))
    temperature, bias = gmm_nig.fit_temperature(model()(x), labels, bias=True)
    control = nll((model()(X) / temperature + bias[:, None, None]).softmax(1), LABELS)
    without = fitted(scans(range(12)), config=HeadConfig(neighbourhoods=False))[0]
    assert nll(many[0].predict(X).probs, LABELS) < 0.7 * control
    assert nll(without.predict(X).probs, LABELS) == pytest.approx(control, rel=0.05)
    assert many[0].head.readout.shared[f.TEMPERATURE].item() == pytest.approx(temperature, rel=0.1)


def test_the_verdict_comes_first_and_foretells_new_places(many):
    uq, summary = many
    assert str(summary).startswith("Better than the softmax") and "24 scans" in summary.verdict
    gain = 1 - nll(uq.predict(X).probs, LABELS) / nll(model()(X).softmax(1), LABELS)
    change, low, high = summary.change()
    assert low < -gain < high < 0 and change == pytest.approx(-gain, abs=0.1)


def test_the_summary_takes_class_names_and_says_what_it_left_off():
    names = ["road", "car", "tree", "person"]
    batches = [(x, labels.where(labels < 3, -100)) for x, labels in scans([0], 4)]
    uq = gmm_nig.wrap(model())
    text = str(uq.fit(batches, groups=lambda _: 1, class_names=names, progress=False))
    assert text.startswith("No clear gain") and "of 1 place" in text
    assert "unusual scans are not faded" in text and "no data for: person" in text
    assert "\nroad " in str(uq.calibrate(batches, class_names=names, progress=False))


@pytest.mark.parametrize(
    ("places", "least", "most"), [(1, 1, 1), (4, 1, 4), (12, 4, 12), (24, 7, 24)]
)
def test_places_are_counted_whatever_the_number_of_frames(places, least, most):
    """An effective number: it reaches the true one only if all places are equally far apart."""
    copies = [
        (x + 0.1 * torch.randn_like(x), labels)
        for x, labels in scans(range(places), 1)
        for _ in range(24 // places)
    ]
    assert least <= fitted(copies)[1].places <= most


def test_the_loaders_order_and_batch_size_change_nothing(many):
    batches = random.Random(0).sample(scans(range(12)), 24)
    uq, summary = fitted([joined(batches[i : i + 3]) for i in range(0, 24, 3)])
    assert summary.verdict == many[1].verdict
    torch.testing.assert_close(uq.predict(X).probs, many[0].predict(X).probs, atol=0.01, rtol=0)


def test_frames_of_one_place_share_a_fold():
    batches = random.Random(0).sample([(*scan(p, f), p) for p in range(8) for f in range(3)], 24)
    uq = gmm_nig.wrap(model())
    uq.fit([batch[:2] for batch in batches], progress=False)
    sample = read(uq._reader([batch[:2] for batch in batches]), uq.head.mixture, False)
    places = find_places(sample, uq.head.mixture)
    pairs = {
        (batch[2], fold)
        for batch, fold in zip(batches, places.folds[places.units].tolist(), strict=True)
    }
    assert len(pairs) <= 9 and len(places.folds.unique()) == 4


@pytest.mark.parametrize("frames", [1, 3, 6])
@pytest.mark.parametrize("place", [0, 1])
def test_a_fit_on_one_place_does_no_harm_elsewhere(place, frames):
    uq, _ = fitted(scans([place], frames), config=HeadConfig(neighbourhoods=False))
    assert nll(uq.predict(X).probs, LABELS) < 1.01 * nll(model()(X).softmax(1), LABELS)
    assert uq.predict(X).trust.mean() > 0.9  # six frames can pass for several places, and fade
    assert uq.predict(100 * X).trust.mean() < 0.05


@pytest.mark.parametrize("labelled", [True, False])
def test_a_shifted_scan_loses_confidence_and_keeps_its_labels(many, labelled):
    uq = many[0] if labelled else fitted([x for x, _ in scans(range(12))])[0]
    moved = X + 1.5 * torch.randn(len(X), WIDTH, 1, 1)
    clean, out, own = uq.predict(X), uq.predict(moved), model()(moved).softmax(1)
    assert nll(out.probs, LABELS) < 0.95 * nll(own, LABELS)
    assert torch.equal(out.labels, own.argmax(1))
    assert out.trust.mean() < 0.9 < 0.97 < clean.trust.mean()
    assert clean.drift.median() < 2 < 3 < out.drift.median()


def test_with_no_labels_the_models_probabilities_stand():
    uq, summary = fitted([x for x, _ in scans(range(12))])
    assert summary.verdict.startswith("No labels") and summary.after is None
    assert (uq.predict(X).probs - model()(X).softmax(1)).abs().mean() < 0.005
    with pytest.raises(ValueError, match="Expected labels"):
        GMMNIGHead(WIDTH, CLASSES).fit(X)


def test_scans_that_are_larger_than_those_of_the_fit_do_not_fade():
    x, labels = (t.movedim(1, -1).flatten(0, -2) for t in (X, LABELS[:, None]))
    parts = torch.randperm(len(x)).split(40)[:60]
    head = GMMNIGHead(WIDTH, CLASSES).fit([(x[part], labels[part, 0]) for part in parts])
    assert (
        head.readout.shared[f.SHIFT_STRENGTH : f.SCAN_LIMIT].any()
        and head.predict(x).trust.mean() > 0.95
    )


def test_a_bare_head_rehearses_on_its_features():
    head = GMMNIGHead(WIDTH, CLASSES).fit(scans(range(12)))
    assert head.predict(X + 1.5).trust.mean() < 0.7 < 0.9 < head.predict(X).trust.mean()


def test_rehearsal_leaves_the_model_the_data_and_the_random_state(many):
    class Greedy(torch.nn.Module):
        """Takes its input out of a mapping, writes to it, and draws random numbers."""

        def __init__(self):
            super().__init__()
            self.net = model()

        def forward(self, batch, *, scale):
            torch.rand(1)
            return self.net(batch.pop("inner")[0].mul_(scale))

    def step(network, batch):
        network({"inner": [batch[0].clone()], "name": "a"}, scale=1)
        return batch[1]

    batches, network = scans(range(12)), Greedy()
    uq, before = gmm_nig.wrap(network), torch.get_rng_state()
    uq.fit(batches, step=step, progress=False)
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(batches, scans(range(12)), rtol=0, atol=0)
    assert_same_state(network.net, model())
    assert_same_state(uq.head, many[0].head)


def test_a_users_own_disturbance_is_learned(many):
    def confuse(batch):  # a faint mark on scans whose labels the model then has no idea of
        return batch[0] + 0.5, batch[1].flip(-1)

    uq = gmm_nig.wrap(model())
    uq.fit(scans(range(12)), disturb=confuse, progress=False)
    assert uq.predict(X + 0.5).trust.mean() < many[0].predict(X + 0.5).trust.mean() - 0.1


def test_a_model_that_takes_no_floats_has_its_features_disturbed():
    class Indexed(torch.nn.Module):
        def __init__(self, images):
            super().__init__()
            self.images, self.net = images, model()

        def forward(self, index):
            return self.net(self.images[index])

    x, labels = joined(scans(range(12)))
    batches = [(torch.tensor([i]), labels[i, None]) for i in range(len(x))]
    uq, _ = fitted(batches, Indexed(torch.cat([x, X / 3])))
    clean, moved = (uq.predict(first + torch.arange(len(X))).trust for first in (0, len(x)))
    assert moved.mean() < 0.9 < 0.97 < clean.mean()


def test_labels_that_are_shifted_by_one_are_named():
    network = model()
    network[2] = layer = torch.nn.Conv2d(16, CLASSES + 1, 1)
    layer.load_state_dict(
        {
            "weight": F.pad(model()[2].weight, [0] * 7 + [1]),
            "bias": F.pad(model()[2].bias, (0, 1), value=-50),
        }
    )
    with pytest.warns(UserWarning, match=r"channel k means label k \+ 1"):
        fitted([(x, labels + 1) for x, labels in scans(range(3))], network)


def test_the_training_set_is_named_and_sharpens_nothing():
    batches = [(x, model()(x).argmax(1)) for x, _ in scans(range(4))]
    with pytest.warns(UserWarning, match="training set"):
        uq, _ = fitted(batches)
    assert (
        uq.predict(batches[0][0]).probs - model()(batches[0][0]).softmax(1)
    ).abs().mean() < 0.002


def test_scans_that_share_no_class_still_give_the_density_its_weight():
    network = torch.nn.Conv1d(4, 4, 1)
    torch.nn.init.zeros_(network.weight)
    labels = torch.arange(8).remainder(4)[:, None].expand(8, 500)
    x = (2 * F.one_hot(labels) + torch.randn(8, 500, 4)).mT
    with pytest.warns(UserWarning, match="no better than chance"):
        uq, _ = fitted(zip(x.split(1), labels.split(1), strict=True), network)
    assert (uq.predict(x).probs.argmax(1) == labels).float().mean() > 0.7


def test_the_sample_does_not_grow_with_the_data():
    head = GMMNIGHead(2, 2)
    sizes = []
    for count in 100, 300:
        batches = ((torch.randn(3000, 2), torch.randint(2, (3000,))) for _ in range(count))
        sample = read(head._reader(batches), head.mixture, False)
        assert sample.weights.sum().item() == pytest.approx(3000 * count, rel=1e-4)
        sizes.append((len(sample.points.labels), len(sample.scans.labels)))
    assert sizes[0] == sizes[1]
