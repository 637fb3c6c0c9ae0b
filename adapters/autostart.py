"""Lightning's callback entry point: `STEPTALLY=1 python train.py`.

Every Trainer in the environment imports this module, so it loads nothing until it is asked to.
"""

from steptally.switch import switched_on


def lightning_callbacks() -> list[object]:
    if not switched_on():
        return []
    from steptally.adapters.lightning.callbacks import AutoTally

    return [AutoTally()]
