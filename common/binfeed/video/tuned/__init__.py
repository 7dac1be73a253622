"""The usual pipelines, with mmaction2's bytes, in a fraction of its time and without importing it."""

from binfeed.core.extras import import_cv2
from binfeed.core.text import printable
from binfeed.video.config import VideoConfig
from binfeed.video.rendered import Renderer


def tuned_renderer(config: VideoConfig) -> Renderer | str:
    """The renderer, or a phrase for what it does not cover, such as `Resize with lazy=True`."""
    import_cv2("Preprocessing video")
    from binfeed.video.tuned.plan import read_plan
    from binfeed.video.tuned.renderer import TunedRenderer
    from binfeed.video.tuned.steps import NotCoveredError

    try:
        return TunedRenderer(read_plan(config))
    except NotCoveredError as error:
        return printable(error)
