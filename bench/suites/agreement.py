"""What can be shown without a GPU: the kernels in Triton's interpreter, on a few tokens, against float64."""

from dataclasses import replace

from ..case import Case, is_ours
from . import divergences, heads, logits


def cases() -> list[Case]:
    """A few cases of each suite, shrunk and not timed, with only ours and eager PyTorch as contenders."""
    head = heads.HeadShape(8, 64, 50257)
    timed = [
        *(logits.PLAIN.at(shape._replace(tokens=2)) for shape in logits.SHAPES),
        logits.BINARY.at(logits.LogitsShape(2, 32000)),
        heads.HeadScenario("", heads.OURS).at(head),
        divergences.of_logits(logits.LogitsShape(2, 50257), beta=0.0),
        divergences.of_heads(head._replace(tokens=2), 128, beta=0.0),
    ]
    return [
        replace(
            case, timed=False, contenders={k: v for k, v in case.contenders.items() if is_ours(k) or k == "PyTorch"}
        )
        for case in timed
    ]
