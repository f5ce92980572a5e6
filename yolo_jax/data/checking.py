"""Find unreadable images before a run starts, and not one by one, hours into it."""

from collections.abc import Sequence

from yolo_jax import hosts
from yolo_jax.data.example import Split
from yolo_jax.errors import UserError

MOST_NAMED = 20


def check_images(splits: Sequence[Split]) -> None:
    """Decodes each image of the user's own files once. A prepared dataset is taken on trust."""

    def failure(split: Split, index: int) -> str | None:
        try:
            split[index]
        except UserError:
            return split.annotations[index].name
        return None

    jobs = [(split, index) for split in splits if not split.prepared for index in range(len(split))]
    names = list(filter(None, hosts.share_out(lambda job: failure(*job), jobs, splits[0].readers, "image files")))
    if names:
        listed = ", ".join(names[:MOST_NAMED]) + ", …" * (len(names) > MOST_NAMED)
        raise UserError(f"{len(names)} images can't be read: {listed}. Replace or remove them.")
