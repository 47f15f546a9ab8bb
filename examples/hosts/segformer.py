"""Hugging Face's SegFormer under its Trainer, with its own loss. `# +` marks the added lines."""

import sys
import tempfile
from functools import partial

import streets
from safetensors.torch import load_model  # +
from transformers import (
    SegformerConfig,
    SegformerForSemanticSegmentation,
    Trainer,
    TrainingArguments,
)

import gmm_nig  # +


def write_tiny_model(path):
    """Stands in for a pretrained model, such as nvidia/mit-b0."""
    sizes = {"hidden_sizes": [16, 32, 40, 64], "depths": [1] * 4, "decoder_hidden_size": 96}
    config = SegformerConfig(num_labels=streets.CLASSES, **sizes)
    SegformerForSemanticSegmentation(config).save_pretrained(path)


def build(path):
    model = SegformerForSemanticSegmentation.from_pretrained(path)
    # With or without the head: transformers 5 saves under older names, and then its Trainer
    # resumes, or loads the best model, without the encoder's weights.
    model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
    uq = gmm_nig.replace_classifier(model, ignore_index=255, labels="labels")  # +
    return model, uq


def reload(checkpoint):
    model, uq = build(checkpoint)
    load_model(model, f"{checkpoint}/model.safetensors")  # + from_pretrained leaves the head out
    return model, uq


def build_trainer(model, data, root, steps):
    samples = [{"pixel_values": image, "labels": labels} for image, labels in data]
    arguments = TrainingArguments(
        root,
        max_steps=steps,
        per_device_train_batch_size=2,
        learning_rate=5e-3,
        eval_strategy="epoch",
        save_strategy="epoch",
        dataloader_pin_memory=False,
    )
    return Trainer(model, arguments, train_dataset=samples[:6], eval_dataset=samples[6:7])


def main(folder=None):
    data = streets.images(folder)
    image, labels = (part[None] for part in data[7])
    with tempfile.TemporaryDirectory() as root:
        write_tiny_model(f"{root}/start")
        model, _ = build(f"{root}/start")
        build_trainer(model, data, root, steps=24).train()
        _, uq = reload(f"{root}/checkpoint-24")
        out = uq.predict(image).resize(image.shape[2:])  # +
    return out, labels


if __name__ == "__main__":
    streets.show(*main(*sys.argv[1:]))
