from pyg_bound.cli import app

app(prog_name="pyg-bound")
