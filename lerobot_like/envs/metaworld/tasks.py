"""Meta-World's tasks, their groups, and a model-written sentence for each. It does not import the simulator."""

_SENTENCES = {
    "assembly": "Lift the ring by its handle and fit it over the post.",
    "basketball": "Drop the basketball through the hoop.",
    "bin-picking": "Move the block out of its bin and into the other bin.",
    "box-close": "Put the lid on the box.",
    "button-press": "Press the button that faces the robot.",
    "button-press-topdown": "Press the button down from above.",
    "button-press-topdown-wall": "Go over the wall, and press the button down from above.",
    "button-press-wall": "Go over the wall, and press the button that faces the robot.",
    "coffee-button": "Switch the coffee machine on.",
    "coffee-pull": "Take the mug away from the coffee machine.",
    "coffee-push": "Slide the mug up to the coffee machine.",
    "dial-turn": "Give the dial a turn.",
    "disassemble": "Lift the ring off the post.",
    "door-close": "Swing the door shut.",
    "door-lock": "Turn the latch down to lock the door.",
    "door-open": "Swing the door open.",
    "door-unlock": "Turn the latch up to unlock the door.",
    "drawer-close": "Push the drawer shut.",
    "drawer-open": "Pull the drawer open.",
    "faucet-close": "Turn the tap off.",
    "faucet-open": "Turn the tap on.",
    "hammer": "Drive the nail in with the hammer.",
    "hand-insert": "Carry the block down into the hole in the table.",
    "handle-press": "Push down the handle that faces the robot.",
    "handle-press-side": "Push down the handle that faces to the side.",
    "handle-pull": "Raise the handle that faces the robot.",
    "handle-pull-side": "Raise the handle that faces to the side.",
    "lever-pull": "Swing the lever up until it stands upright.",
    "peg-insert-side": "Grasp the peg and insert it into the hole in the side of the box.",
    "peg-unplug-side": "Draw the plug out of the side of the box.",
    "pick-out-of-hole": "Lift the block out of the pit.",
    "pick-place": "Pick the puck up and lift it to the target.",
    "pick-place-wall": "Pick the puck up and lift it over the wall to the target.",
    "plate-slide": "Slide the disc forwards into the net.",
    "plate-slide-back": "Draw the disc back out of the net.",
    "plate-slide-back-side": "Draw the disc out of the net at the side.",
    "plate-slide-side": "Slide the disc into the net at the side.",
    "push": "Push the puck along the table to the target.",
    "push-back": "Drag the block back towards the robot, to the target.",
    "push-wall": "Push the puck around the wall to the target.",
    "reach": "Move the empty gripper to the target.",
    "reach-wall": "Move the empty gripper over the wall to the target.",
    "shelf-place": "Put the block on the shelf.",
    "soccer": "Roll the football into the net.",
    "stick-pull": "Hook the flask with the stick and drag it to the target.",
    "stick-push": "Shove the flask to the target with the stick.",
    "sweep": "Sweep the block to the edge of the table.",
    "sweep-into": "Sweep the block into the hole in the table.",
    "window-close": "Slide the window shut.",
    "window-open": "Slide the window open.",
}
SENTENCES = {f"{name}-v3": sentence for name, sentence in _SENTENCES.items()}


def _group(names: str) -> tuple[str, ...]:
    return tuple(f"{name}-v3" for name in names.split())


_MT10 = """reach push pick-place door-open drawer-open drawer-close button-press-topdown peg-insert-side window-open
window-close"""
# The levels of difficulty that LeRobot takes for --env.task. All other tasks are easy.
_HARDER = {
    "medium": _group(
        "basketball bin-picking box-close coffee-pull coffee-push hammer peg-insert-side push-wall soccer sweep "
        "sweep-into"
    ),
    "hard": _group("assembly hand-insert pick-out-of-hole pick-place push push-back"),
    "very_hard": _group("disassemble pick-place-wall shelf-place stick-pull stick-push"),
}
GROUPS = {
    "MT10": _group(_MT10),
    "MT50": tuple(SENTENCES),
    "easy": tuple(task for task in SENTENCES if not any(task in group for group in _HARDER.values())),
    **_HARDER,
}
