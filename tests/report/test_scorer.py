import pytest
import torch

from gmm_nig.metrics import Reliability


@pytest.mark.parametrize("sharpness", [1, 3, 8])
def test_fixed_bins_of_confidence_equal_the_exact_ranks(sharpness):
    logits = sharpness * torch.randn(20_000, 5)
    probs, labels = logits.softmax(1), (logits + sharpness * torch.randn(20_000, 5)).argmax(1)
    predicted, weight = probs.argmax(1).where(torch.rand(20_000) < 0.9, 2), torch.rand(20_000)
    fast, exact = Reliability(5, rank="confidence"), Reliability(5)
    fast.update(probs, labels, None, predicted, weight)
    exact.update(probs, labels, -probs[range(20_000), predicted], predicted, weight)
    for result in "compute", "reliability_diagram", "risk_coverage":
        both = getattr(fast, result)(), getattr(exact, result)()
        torch.testing.assert_close(*both, atol=2e-3, rtol=0)
    with pytest.raises(ValueError, match="received both"):
        fast.update(probs, labels, weight)
