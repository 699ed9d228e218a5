"""Usage: `python predict_onnx.py MODEL.onnx IMAGE MAP.png`.

Prints the best class, its score and the verdict, and draws the class's map. It needs
ONNX Runtime, NumPy and Pillow, and imagecodecs for 16-bit color.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import ExifTags, Image, ImageOps

Tag = ExifTags.Base


def select_range(values, pixel_scale):
    """Return the values that map to 0 and 255, as salnet does for more than 8 bits."""
    is_float = values.dtype.kind == "f"
    if fitted_range := (pixel_scale or {}).get("floats" if is_float else "integers"):
        return fitted_range
    # The model was trained on 8 bits: take the least range that fits, ignoring hot pixels.
    eroded = np.lib.stride_tricks.sliding_window_view(values, (2, 2), (0, 1)).min((3, 4)).max(2)
    high = np.sort(eroded, None)[-1 - min(16, eroded.size // 200)]
    for white in (1,) if is_float else (255, 4095, 65535):
        if values.min() >= -0.1 * white and high <= 1.1 * white:
            return 0, white
    sys.exit("The image's values are outside the model's range. Divide 0-255 floats by 255.")


def load_image(path, pixel_scale):
    """Return an upright 8-bit RGB image."""
    image = Image.open(path)
    tags = getattr(image, "tag_v2", {})
    is_deep_png = image.format == "PNG" and ";16" in str(image.tile)
    if image.mode[0] in "IF":
        values = np.atleast_3d(ImageOps.exif_transpose(image))
    elif is_deep_png or max(tags.get(Tag.BitsPerSample, [8])) > 8:  # Pillow keeps only 8 bits
        import imagecodecs

        values = imagecodecs.imread(path)
        values = np.moveaxis(values, 0, 2) if tags.get(Tag.PlanarConfiguration) == 2 else values
        values = values[..., : 3 if values.shape[2] > 2 else 1]
    else:
        return ImageOps.exif_transpose(image).convert("RGB")
    black, white = select_range(values, pixel_scale)
    pixels = np.interp(np.nan_to_num(values, nan=black), (black, white), (0, 255)).round()
    pixels = 255 - pixels if tags.get(Tag.PhotometricInterpretation) == 0 else pixels
    converted = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8))
    if image.mode[0] not in "IF":  # imagecodecs ignores the orientation
        converted.getexif()[Tag.Orientation] = image.getexif().get(Tag.Orientation, 1)
    return ImageOps.exif_transpose(converted)


model_path, image_path, map_path = sys.argv[1:]
session = onnxruntime.InferenceSession(model_path)
metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
image = load_image(image_path, metadata["settings"]["pixel_scale"])
pixels = np.array(image.resize(metadata["size"][::-1]) if metadata["size"] else image)
batches = session.run(None, {"images": pixels.transpose(2, 0, 1)[None]})
outputs = {info.name: batch[0] for info, batch in zip(session.get_outputs(), batches, strict=True)}

best = outputs["scores"].argmax()
verdict = [metadata["verdicts"][outputs["verdict"]]] if "verdict" in outputs else []
print(metadata["classes"][best], outputs["scores"][best], *verdict)
opacity = np.interp(outputs["maps"][best], metadata["colour_range"][best], [0, 160])
mask = Image.fromarray(opacity.astype(np.uint8)).resize(image.size, Image.Resampling.BILINEAR)
image.paste("red", mask=mask)
image.save(map_path)
