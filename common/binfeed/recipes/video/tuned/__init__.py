"""The usual pipelines, with mmaction2's bytes, in a fraction of its time and without importing it."""

from binfeed.datasets.video.config import VideoConfig
from binfeed.extras import import_cv2
from binfeed.recipes.video.rendered import Renderer
from binfeed.text import printable


def tuned_renderer(config: VideoConfig) -> Renderer | str:
    """The renderer, or a phrase for what it does not cover, such as `Resize with lazy=True`."""
    import_cv2("Preprocessing video")
    from binfeed.recipes.video.tuned.plan import read_plan
    from binfeed.recipes.video.tuned.renderer import TunedRenderer
    from binfeed.recipes.video.tuned.steps import NotCoveredError

    try:
        return TunedRenderer(read_plan(config))
    except NotCoveredError as error:
        return printable(error)
