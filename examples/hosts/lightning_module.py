"""A Lightning module that trains, validates, saves and reloads. `# +` marks the added lines."""

import sys
import tempfile

import lightning as L
import streets
import torch
from torch.utils.data import DataLoader

import gmm_nig  # +
from gmm_nig.lidar.backbones import SmallNet


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = SmallNet(3, streets.CLASSES)
        self.uq = gmm_nig.replace_classifier(self.net, ignore_index=255)  # +

    def training_step(self, batch):
        image, labels = batch
        self.net(image)
        return self.uq.loss(labels)  # +

    def validation_step(self, batch):
        image, labels = batch
        self.log(
            "nll", torch.nn.functional.cross_entropy(self.net(image), labels, ignore_index=255)
        )

    def predict_step(self, batch):
        return self.uq.predict(batch[0])  # +

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


def build_trainer(root, epochs):
    return L.Trainer(
        default_root_dir=root,
        max_epochs=epochs,
        num_sanity_val_steps=0,  # + the head cannot predict before its first update
        devices=1,
        logger=False,
    )


def main(folder=None):
    data = streets.images(folder)
    with tempfile.TemporaryDirectory() as root:
        trainer = build_trainer(root, epochs=4)
        trainer.fit(Segmenter(), DataLoader(data[:6]), DataLoader(data[6:7]))
        module = Segmenter.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        (out,) = trainer.predict(module, DataLoader(data[7:]))
    return out, data[7][1][None]


if __name__ == "__main__":
    streets.show(*main(*sys.argv[1:]))
