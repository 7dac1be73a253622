"""What MLPerf and CK make of an image, computed the plain way with OpenCV and NumPy."""

import numpy as np

RESNET_MEANS = [123.68, 116.78, 103.94]


def opencv_pixels(path, interpolation, size=(224, 224), percent=87.5):
    import cv2

    rgb = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)
    high, wide = rgb.shape[:2]
    rows, columns = (int(100.0 * side / percent) for side in size)
    target = (columns, int(rows * high / wide)) if high > wide else (int(columns * wide / high), rows)
    resized = cv2.resize(rgb, target, interpolation=getattr(cv2, interpolation))
    window = (
        slice(int((whole - side) / 2), int((whole + side) / 2))
        for whole, side in zip(resized.shape, size, strict=False)
    )
    return resized[tuple(window)]


def opencv_tensor(path, recipe_name, **geometry):
    """float32 [height, width, 3]."""
    if recipe_name == "ck-mobilenet":
        return opencv_pixels(path, "INTER_LINEAR", **geometry).astype(np.float32) / 127.5 - 1.0
    values = opencv_pixels(path, "INTER_AREA", **geometry).astype(np.float32)
    values -= RESNET_MEANS if recipe_name == "ck-resnet" else np.array(RESNET_MEANS, np.float32)
    return values
