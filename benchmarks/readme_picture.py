"""docs/maps.jpg: a VOC model's maps on public-domain photographs that scikit-image ships.

python train.py dataset=voc2007 features=backbone output=RUN
python benchmarks/readme_picture.py RUN
"""

import sys

from PIL import Image, ImageDraw, ImageFont
from skimage import data

import salnet
from salnet.report.overlays import overlay

HEIGHT, GAP = 220, 6
PANELS = [("astronaut", "person"), ("chelsea", "cat"), ("camera", "person"), ("chelsea", "bus")]

model, overlays = salnet.load(sys.argv[1]), []
for name, label in PANELS:
    photo = Image.fromarray(getattr(data, name)())
    explanation = model.explain([photo])
    overlay_image = overlay(photo, explanation, 0, label).resize(
        (photo.width * HEIGHT // photo.height, HEIGHT)
    )
    caption = f"{label}: {explanation.scores[0, model.classes.index(label)]:+.1f}"
    font = ImageFont.load_default(17)
    ImageDraw.Draw(overlay_image).text(
        (8, HEIGHT - 27), caption, "white", font, stroke_width=2, stroke_fill="black"
    )
    overlays.append(overlay_image)

sheet, left = Image.new("RGB", (sum(p.width + GAP for p in overlays) - GAP, HEIGHT), "white"), 0
for overlay_image in overlays:
    sheet.paste(overlay_image, (left, 0))
    left += overlay_image.width + GAP
sheet.save("docs/maps.jpg", quality=88)
