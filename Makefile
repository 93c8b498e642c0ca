PYTEST := pytest --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: demo quick test test-newest

demo: .venv/installed
	.venv/bin/torchpose-data demo

# Uses the versions in .ci/pinned.txt, so that a library's release cannot change the result.
test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/$(PYTEST)

quick: .venv/installed
	.venv/bin/$(PYTEST) -m "not slow"

# Uses the latest release of every library, in a new environment each time.
test-newest:
	rm -rf .venv-newest
	.ci/create-venv .venv-newest
	.venv-newest/bin/pip install --quiet --editable ".[dev]"
	.venv-newest/bin/pip install --quiet --no-deps ultralytics
	.venv-newest/bin/$(PYTEST)

.venv/installed: pyproject.toml .ci/pinned.txt .ci/no-deps.txt .python-version
	.ci/create-venv .venv
	.venv/bin/pip install --quiet --constraint .ci/pinned.txt --editable ".[dev]"
	.venv/bin/pip install --quiet --no-deps --requirement .ci/no-deps.txt
	touch $@
