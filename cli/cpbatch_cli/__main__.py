from cpbatch_cli.main import app

app(prog_name="cpbatch")
