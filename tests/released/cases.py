"""The models and arguments of the saved files, which make.py and the tests share."""

import io
import lzma
from pathlib import Path

import torch
from torch import nn

import gmm_nig
from gmm_nig import GMMNIGHead, HeadConfig

HERE = Path(__file__).parent
D, C, K = 6, 4, 2
BACKBONE = "method.net.features."  # the keys of a model.pt that `backbone_tensor` gives
METHODS = "softmax", "gmm-nig", "wrap", "gmm-nig-published", "gmm-niw"


def plain_head():
    return GMMNIGHead(D, C, K)


def mlp():
    return nn.Sequential(nn.Linear(D, 8), nn.ReLU(), nn.Linear(8, C))


def convnet():
    return nn.Sequential(nn.Conv2d(D, 8, 1), nn.ReLU(), nn.Conv2d(8, C, 1))


def encoder():
    return nn.Sequential(nn.Linear(D, 8), nn.ReLU(), nn.Linear(8, D))


def whole(output):
    return output


def position(image):
    return image[:, :3]


def filled(image):
    return image[:, 3] > -2


class Cropped(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = convnet()

    def forward(self, image):
        return self.net(nn.functional.pad(image, (2, 1, 1, 0)))[..., 1:, 2:-1]


HEADS = {
    "head-fitted": plain_head,
    "head-trained": plain_head,
    "head-projected": lambda: GMMNIGHead(D, C, K, config=HeadConfig(max_features=4)),
    "head-published": lambda: GMMNIGHead.as_published(D, C, K),
    "head-added-class": plain_head,
    "head-adapted": plain_head,
}

_FEATURES = {"features": whole, "in_features": D, "num_classes": C}
HANDLES = {
    "wrap-points": (mlp, {}),
    "wrap-images": (convnet, {}),
    "wrap-kept-labels": (mlp, {"keep_labels": True, "ignore_index": 0}),
    "wrap-density-only": (mlp, {"host_logits": False}),
    "wrap-absent-class": (mlp, {}),
    "wrap-added-class": (mlp, {}),
    "wrap-features": (encoder, _FEATURES),
    "replace-trained": (mlp, {}),
    "replace-calibrated": (mlp, {}),
    "replace-images": (convnet, {}),
    "replace-features-trained": (encoder, _FEATURES),
    "replace-features-calibrated": (encoder, _FEATURES),
    "replace-density-only-trained": (mlp, {"host_logits": False}),
    "replace-density-only-calibrated": (mlp, {"host_logits": False}),
}
# From format 2 on.
PLACED = {"coords": position, "mask": filled}
HANDLES |= {"wrap-placed-images": (convnet, PLACED), "wrap-unlabelled-images": (convnet, {})}
HANDLES |= {"wrap-adapted-images": (convnet, {}), "wrap-cropped-images": (Cropped, {})}
TOOL_SOURCES = "head-fitted", "wrap-images", "replace-images"


def attach(name, model):
    call = gmm_nig.wrap if name.startswith("wrap") else gmm_nig.replace_classifier
    return call(model, components=K, **HANDLES[name][1])


def backbone_tensor(key, shape):
    """A tensor of the small backbone. Integer arithmetic makes it the same on every machine."""
    shape = torch.Size(shape)
    if key.endswith("num_batches_tracked"):
        return torch.tensor(1)
    n = torch.arange(shape.numel()) + 7919 * sum(key.encode())
    noise = ((n * n % 65521 * 31337 + n * 12347) % 65521 / 32760 - 1).float().view(shape)
    if len(shape) > 1:
        return noise * (6 / shape[1:].numel()) ** 0.5
    return key.endswith(("weight", "running_var")) + noise / 10


def read(version, name):
    content = lzma.decompress((HERE / f"format{version}" / f"{name}.pt.xz").read_bytes())
    return torch.load(io.BytesIO(content), weights_only=True)


def restored(version, name):
    """A head, or a handle, with the state dicts that were saved."""
    saved = read(version, name)
    if name in HEADS:
        head = HEADS[name]()
        head.load_state_dict(saved["state"])
        return head.eval()
    model = HANDLES[name][0]().eval()
    uq = attach(name, model)
    model.load_state_dict(saved["model"])
    if name.startswith("wrap"):
        uq.load_state_dict(saved["state"])
    return uq


def write_run(version, method, folder):
    stored = read(version, f"model-{method}")
    for key, shape in stored["backbone"].items():
        stored["saved"]["state"][key] = backbone_tensor(key, shape)
    torch.save(stored["saved"], folder / "model.pt")
    return stored
