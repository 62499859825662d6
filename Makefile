BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint proto FORCE

demo: .venv/installed
	$(BIN)/faceverify demo $(if $(DATA),--data "$(DATA)")

test: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint docker/*.Dockerfile
	$(BIN)/shellcheck .ci/run docker/reproduce scripts/create-* scripts/install-*

# An old protoc, because generated code rejects any protobuf library older than its generator. It has no 3.14 build.
proto:
	PYTHON= scripts/create-environment build/protoc 3.11 --replace
	build/protoc/bin/python -m pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
	build/protoc/bin/python -m grpc_tools.protoc -Ipython --python_out=python --pyi_out=python caffe/proto/caffe.proto

# Checked on every run, but touched only for a new environment. `make PYTHON=PATH` chooses the interpreter.
.venv/created: FORCE
	@scripts/create-environment .venv "$$(cat .python-version)" --replace
	@test -e $@ || touch $@

.venv/installed: .venv/created pyproject.toml constraints.txt
	$(INSTALL) --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	touch $@
