"""Fine-tune a torchvision network through the head, in a plain PyTorch loop."""

import torch
from torch import nn
from torchvision.models import resnet18

import salnet


class Classifier(nn.Module):
    def __init__(self, class_count):
        super().__init__()
        self.trunk = nn.Sequential(*list(resnet18().children())[:6])  # 128 channels, stride 8
        self.head = salnet.SaliencyLatentSVM(
            36, 128, class_count, lam=1e-3, shared_weights=True, constraint="simplex"
        )

    def forward(self, images):
        cells = self.trunk(images).flatten(2).transpose(1, 2)  # [B, 36, 128]
        return self.head(nn.functional.normalize(cells, dim=2))


def generate_batch(size):
    """Noise with a small red, green or blue square somewhere. Replace with a DataLoader."""
    images, labels = torch.rand(size, 3, 48, 48), torch.randint(3, (size,))
    for image, label, (y, x) in zip(images, labels, torch.randint(42, (size, 2)), strict=True):
        image[:, y : y + 6, x : x + 6] = torch.eye(3)[label, :, None, None]
    return images, labels


torch.manual_seed(0)
model = Classifier(3)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for _ in range(60):
    images, labels = generate_batch(16)
    loss = model.head.loss(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    model.head.project_()

images, labels = generate_batch(200)
accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
print(f"accuracy {accuracy:.2f}")
