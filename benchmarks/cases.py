"""The benchmark cases."""

import dataclasses

SMALL_IMAGE_SIZE, LARGE_IMAGE_SIZE = (640, 480), (6000, 4000)
CONFIG_NAMES = {"paper": "ncaa", "fast": "fast"}


@dataclasses.dataclass(frozen=True)
class Case:
    """A workload's model and input size. `kind` selects the method `build_{kind}_job`."""

    kind: str
    model: str = ""
    image_count: int = 1
    person_count: int = 8
    image_size: tuple[int, int] = SMALL_IMAGE_SIZE

    @property
    def is_shipped(self) -> bool:
        return self.model not in CONFIG_NAMES


def get_comparison_cases(has_accelerator: bool) -> dict[str, Case]:
    """Returns the cases that are compared with PyTorch, which are smaller on a CPU."""
    if has_accelerator:
        return {
            "paper-step-16x8": Case("step", "paper", 16),
            "paper-infer-16x8": Case("infer", "paper", 16),
            "fast-step-16x8": Case("step", "fast", 16),
            "fast-infer-16x8": Case("infer", "fast", 16),
            "faces-files": Case("rank_many", "faces", 128),
            "bodies-files": Case("rank_many", "bodies", 128),
        }
    return {
        "paper-step-3x8": Case("step", "paper", 3),
        "paper-infer-1x8": Case("infer", "paper"),
        "paper-infer-1x50": Case("infer", "paper", person_count=50),
        "fast-step-3x8": Case("step", "fast", 3),
        "fast-infer-1x8": Case("infer", "fast"),
        "faces-files": Case("rank_many", "faces", 12),
        "bodies-files": Case("rank_many", "bodies", 12),
    }


def get_interface_cases(has_accelerator: bool) -> dict[str, Case]:
    """Returns the cases of the public API, which are timed without a PyTorch baseline."""
    file_count, batch_size = (256, 16) if has_accelerator else (8, 3)
    cases: dict[str, Case] = {}
    for model in CONFIG_NAMES:
        cases |= {
            f"{model}-rank": Case("rank", model),
            f"{model}-rank-50": Case("rank", model, person_count=50),
            f"{model}-rank-24mp": Case("rank", model, image_size=LARGE_IMAGE_SIZE),
            f"{model}-files": Case("rank_many", model, file_count),
            f"{model}-train": Case("train", model, batch_size),
            f"{model}-input": Case("input", model, 60),
            f"{model}-input-24mp": Case("input", model, 6, image_size=LARGE_IMAGE_SIZE),
        }
    for model in ("faces", "bodies"):
        cases |= {
            f"{model}-rank": Case("rank", model),
            f"{model}-first-cold": Case("first_cold", model),
            f"{model}-first-warm": Case("first_warm", model),
        }
    return cases
