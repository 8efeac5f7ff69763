"""A sensitivity analysis as text and as a figure."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pyg_bound.sensitivity.analysis import Sensitivity

_FORMATS = {"measured": ".3g", "recursion": ".3g", "envelope": ".3g", "kl_share": ".1%"}


def describe(result: "Sensitivity") -> str:
    rows, envelope = result.rows(), result.envelope
    numbers = list(_FORMATS) if envelope else ["measured"]
    table = [["block", "role", "shape", *numbers, ""]]
    for row in rows:
        cells = [row["block"], row["role"], "×".join(map(str, row["shape"])) or "1"]
        cells += [format(row[column], _FORMATS[column]) for column in numbers]
        table.append([*cells, "ABOVE THE ENVELOPE" * row["exceeds_envelope"]])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    if envelope is None:
        return "\n".join([*lines, "", f"There is no envelope and no posterior: {result.absent}."])
    heaviest = max(rows, key=lambda row: row["kl"])
    lines += [
        "",
        f"Form {envelope.form}: envelope {envelope.clean:.3g}, and {envelope.attacked:.3g} under attack.",
        f"At gamma = {result.gamma:g}, sigma = {result.posterior.sigma:.3g} and KL = {result.posterior.kl:.3g} nats, "
        f"of which {heaviest['block']} holds {heaviest['kl_share']:.0%}.",
    ]
    if envelope.form == "extended":
        lines.append(f"{max(rows, key=lambda row: row['recursion'])['block']} sets the envelope.")
    if envelope.form == "gcn":
        lines.append("That envelope is for blocks rescaled to one spectral norm; the table undoes the rescaling.")
    if result.exceeded:
        tied = any(result.blocks[name].block.uses > 1 for name in result.exceeded)
        cause = " (20) bounds one use of a block, and a tied block's uses add up." if tied else ""
        lines.append(f"Lemma 2 fails here: the Jacobian of {', '.join(result.exceeded)} exceeds the envelope.{cause}")
    return "\n".join(lines)


def plot(result: "Sensitivity") -> "Figure":
    import matplotlib.pyplot as plt

    rows, places = result.rows(), range(len(result.blocks))
    ratios = [2, 1] if result.envelope else [1]
    figure = plt.figure(figsize=(8.5, 1.6 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots(1, len(ratios), sharey=True, squeeze=False, width_ratios=ratios)[0]
    norms = axes[0]
    for exceeds, colour, label in ((False, "tab:blue", "singular values"), (True, "tab:red", "above the envelope")):
        # Rounding leaves the null directions near 1e-17, which would stretch the axis.
        points = [
            (value, place)
            for place, row in enumerate(rows)
            for value in row["singular_values"]
            if value > 1e-9 * row["measured"] and (row["exceeds_envelope"] and value > row["envelope"]) == exceeds
        ]
        if points:
            norms.plot(*zip(*points, strict=True), "o", color=colour, alpha=0.7, label=label)
    if result.envelope:
        norms.plot([row["recursion"] for row in rows], places, "D", color="0.4", mfc="none", label="norm recursion")
        norms.plot([row["envelope"] for row in rows], places, "k|", ms=16, mew=2, label="envelope (20)")
        bars = axes[1].barh(places, [100 * row["kl_share"] for row in rows], color="navy")
        axes[1].bar_label(bars, fmt="%.1f", padding=3)
        axes[1].margins(x=0.2)
        axes[1].set(xlabel=f"% of KL = {result.posterior.kl:.3g} nats")
    norms.set(xscale="log", xlabel="Jacobian of the logits", ylim=(len(rows) - 0.5, -0.5))
    norms.set_yticks(places, list(result.blocks))
    norms.grid(axis="y", color="0.9")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure
