"""Fine-tune a trained model end to end, inside a Lightning module of your own.

salnet train dataset=folder dataset.root=DIR features=backbone output=run
python lightning_finetune.py run/model.safetensors DIR tuned.safetensors
"""

import argparse

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import salnet


class FineTuning(pl.LightningModule):
    def __init__(self, model, learning_rate):
        super().__init__()
        self.model, self.learning_rate = model.requires_grad_().train(), learning_rate

    def training_step(self, batch):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.model(images), labels)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(images))
        return loss

    def on_train_epoch_end(self):
        print(f"epoch {self.current_epoch}: loss {self.trainer.callback_metrics['loss']:.4f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.learning_rate)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("directory", help="DIR/<class>/<images>, with none of your test images")
parser.add_argument("output")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--learning-rate", type=float, default=1e-5)
arguments = parser.parse_args()

torch.manual_seed(0)
model, dataset = salnet.load(arguments.model), ImageFolder(arguments.directory)


def collate_batch(pairs):
    """Paths stay a list, since the images differ in size. Classes are matched by name."""
    labels = [model.classes.index(dataset.classes[label]) for _, label in pairs]
    return [path for path, _ in pairs], torch.tensor(labels)


trainer = pl.Trainer(
    max_epochs=arguments.epochs,
    devices=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
loader = DataLoader(dataset.samples, batch_size=8, shuffle=True, collate_fn=collate_batch)
trainer.fit(FineTuning(model, arguments.learning_rate), loader)
# Probabilities and thresholds are still those of the old weights: run salnet calibrate next.
salnet.save(model, arguments.output)
