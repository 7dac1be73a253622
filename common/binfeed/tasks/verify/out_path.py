from binfeed.tasks.broken_list import BROKEN_FILES

DEFAULT = BROKEN_FILES
