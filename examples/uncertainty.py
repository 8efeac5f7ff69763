"""Which members of the karate club are least certain, why, and whom to ask next."""

from torch_geometric.datasets import KarateClub

from pyg_bound.uncertainty import LinUProp

club = KarateClub()[0]
model, known = LinUProp(epsilon=0.01), club.train_mask.clone()

result = model.analyse(club.y, club.edge_index, known)
print(f"{result.steps} steps, spectral radius {result.spectral_radius():.2f}")

node = int(result.widths.sum(1).argmax())
shares = result.attribution(node).sum(1) / result.widths[node].sum()
causes = ", ".join(f"member {cause} ({shares[cause]:.0%})" for cause in shares.topk(3).indices.tolist())
print(f"Member {node} has the widest intervals. They come from {causes}.")

for _ in range(4):
    accuracy = (result.logits.argmax(1) == club.y)[~known].float().mean()
    asked = result.query(2, rule="confidence")
    print(f"{int(known.sum())} labels, {accuracy:.0%} of the rest right. Ask {asked.tolist()}.")
    known[asked] = True
    result = model.analyse(club.y, club.edge_index, known)
