# docs/install.md describes the targets and their variables.

NAME := tuned-profiles-epyc
VERSION := $(shell sed -n 's/^VERSION = "\(.*\)"$$/\1/p' plugins/tuned_epyc/__init__.py)
REVISION ?= 1
DIST ?= dist
# JITTER=no leaves out the compiled programs: the sampler and the meter.
JITTER ?= yes
export NAME VERSION REVISION JITTER

.DELETE_ON_ERROR:
.PHONY: all manual install install-main install-jitter deb rpm repo clean
.PHONY: setup setup-interop demo lint test test-interop test-packages test-guest test-matrix bench guest-setup

# Build

CFLAGS ?= -O2 -g -Wall -Wextra
PROGRAMS := $(if $(filter no,$(JITTER)),,build/epyc-sampler build/epyc-meter)

all: $(PROGRAMS)

.SECONDEXPANSION:
build/epyc-%: $$(wildcard scripts/$$*/*.[ch])
	mkdir -p build
	$(CC) $(CPPFLAGS) $(CFLAGS) -pthread $(LDFLAGS) -o $@ $(filter %.c,$^) $(LDLIBS)

# A source tarball brings the man pages and completions with it.
MANUAL := $(or $(wildcard manual),build/manual)

manual:
	$(if $(wildcard manual),,rm -rf $(MANUAL) && tools/build-manual $(MANUAL))

clean:
	rm -rf build dist .mypy_cache .pytest_cache .ruff_cache
	find plugins tests tools -name __pycache__ -prune -exec rm -rf {} +

# Install

# On Debian, sysconfig names a folder under /usr/local, where TuneD is not.
PYTHON_SITE ?= $(or $(wildcard /usr/lib/python3/dist-packages),$(shell /usr/bin/python3 -c \
	'import sys; print("/usr/lib/python%d.%d/site-packages" % sys.version_info[:2])'))
PROFILES := $(patsubst profiles/%/tuned.conf,%,$(wildcard profiles/*/tuned.conf))
# TuneD 2.23 moved its profiles one folder down. With links in the old place, every version finds ours.
PROFILE_DIR ?= /usr/lib/tuned/profiles
PROFILE_LINKS ?= yes
LINK_HOOKS ?= /usr/lib/NetworkManager/dispatcher.d/90-tuned-epyc /etc/network/if-up.d/tuned-epyc
DOC_DIR ?= /usr/share/doc/$(NAME)
ZSH_DIR ?= /usr/share/zsh/vendor-completions
UNIT_DIR := /usr/lib/systemd/system
# systemd requires a mount unit to be named after its folder.
CLAIMS_UNIT := run-tuned\x2depyc\x2dclaims.mount

# $(call put,MODE,FILES,FOLDER)
put = $(if $(wildcard $(2)),install -D -p -m $(1) -t "$(DESTDIR)$(3)" $(wildcard $(2)))
# $(call put-tree,TREE,FOLDER) keeps which files are executable.
put-tree = [ ! -d $(1) ] || { install -d "$(DESTDIR)$(2)" && \
	tar -cC $(1) --exclude=__pycache__ --mode=u=rwX,go=rX . | tar -xpC "$(DESTDIR)$(2)" --no-same-owner; }

install: install-main $(if $(PROGRAMS),install-jitter)

install-main: manual
	$(call put,755,scripts/epyc-tune scripts/epyc-verify,/usr/bin)
	$(call put-tree,plugins/tuned_epyc,$(PYTHON_SITE)/tuned_epyc)
	$(call put,644,plugins/plugin_epyc.py,$(PYTHON_SITE)/tuned/plugins)
	$(call put,644,plugins/function_epyc.py,$(PYTHON_SITE)/tuned/profiles/functions)
	for name in $(PROFILES); do \
		install -D -p -m 644 -t "$(DESTDIR)$(PROFILE_DIR)/$$name" profiles/$$name/tuned.conf || exit; \
		[ $(PROFILE_LINKS) = no ] || ln -sfT profiles/$$name "$(DESTDIR)/usr/lib/tuned/$$name" || exit; \
	done
	$(call put,644,profiles/*.conf,/etc/tuned)
	$(call put,644,systemd/*.service systemd/*.timer systemd/*.path,$(UNIT_DIR))
	install -d "$(DESTDIR)$(UNIT_DIR)/tuned.service.wants"
	ln -sf ../epyc-tune.service "$(DESTDIR)$(UNIT_DIR)/tuned.service.wants/"
	for unit in irqbalance tuned tuned-ppd; do \
		install -D -p -m 644 systemd/$$unit.conf "$(DESTDIR)$(UNIT_DIR)/$$unit.service.d/zz-tuned-epyc.conf" || exit; \
	done
	$(call put,644,systemd/*.rules,/usr/lib/udev/rules.d)
	install -D -p -m 644 systemd/claims.mount "$(DESTDIR)$(UNIT_DIR)/$(CLAIMS_UNIT)"
	install -d "$(DESTDIR)$(UNIT_DIR)/local-fs.target.wants"
	ln -sf "../$(CLAIMS_UNIT)" "$(DESTDIR)$(UNIT_DIR)/local-fs.target.wants/"
	for hook in $(LINK_HOOKS); do install -D -p -m 755 systemd/link-up "$(DESTDIR)$$hook" || exit; done
	$(call put-tree,contrib,/usr/share/$(NAME))
	$(call put,644,README.md CHANGELOG.md,$(DOC_DIR))
	$(call put-tree,docs,$(DOC_DIR)/docs)
	$(call put-tree,$(MANUAL)/man,/usr/share/man)
	$(call put-tree,$(MANUAL)/bash,/usr/share/bash-completion/completions)
	$(call put-tree,$(MANUAL)/zsh,$(ZSH_DIR))

install-jitter: build/epyc-sampler build/epyc-meter
	install -D -m 755 -t "$(DESTDIR)/usr/libexec/$(NAME)" $^

# Packages

deb:
	@tools/apt-install deb
	tools/build-deb "$(DIST)" $(if $(PROGRAMS),binary,all)

rpm:
	@tools/apt-install rpm
	tools/build-rpm "$(DIST)" $(RPM_TARGETS)

repo: deb rpm
	@tools/apt-install repo
	tools/build-repo "$(DIST)"

# Development

BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
WORKERS ?= $(shell nproc)
# Tests of one xdist_group go to one worker, so they never run at the same time.
IN_PARALLEL := -n $(WORKERS) --dist loadgroup
# vermin checks only syntax and imports, so these tests also run on Python 3.6 itself.
ON_PYTHON_FLOOR := $(patsubst %,tests/unit/test_%.py,plan* last_good limits report* apply failures switching stalls streams stored_files verify verify_running tuned_profiles boot_* jobs_pin jobs_gpus jobs_given_gpus jobs_exec jobs_needs what_if jobs_slurm jobs_run jobs_slots repeated_options owners keeper workloads_* dynamic nic_queues jitter_blame jitter_watch jitter_record modules measure_* compare bios_*)
EPYC_GUEST_RELEASES ?= $(or $(EPYC_GUEST_RELEASE),11 12 13)

setup:
	@tools/setup

setup-interop: setup
	@tools/setup-interop

demo:
	@tools/apt-install demo
	@echo "== This machine"
	@scripts/epyc-tune plan --profile lowlatency || [ $$? = 2 ]
	@printf '\n== Two sockets of 64 cores, laid out as in an EPYC 7702\n'
	@scripts/epyc-tune plan --profile lowlatency --topology 'processor=rome sockets=2 ccxs=16 cores=4'

# vermin takes our module `file` for the builtin of Python 2, and would then skip each file that uses it.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tools/list-sources | xargs -d '\n' awk 'FNR == 1 && /^#!.*sh$$|^# shellcheck/ { print FILENAME } { nextfile }' \
		| xargs -d '\n' shellcheck -x
	$(BIN)/mypy plugins tools/manual.py
	$(BIN)/vermin -q --eval-annotations --no-tips --violations -t=3.6- --exclude file plugins scripts/epyc-* contrib/slurm/health-check

test: lint all
	tools/in-memory $(PYTEST) $(IN_PARALLEL) tests/unit

# Each file stays with one worker, since its tests share costly runs of the other program.
test-interop: setup-interop all
	$(PYTEST) -n $(WORKERS) --dist loadfile tests/interop
	tools/in-memory tools/test-python-floor $(IN_PARALLEL) $(ON_PYTHON_FLOOR)

test-packages: setup
	@tools/apt-install packages deb rpm repo
	$(PYTEST) tests/packages

guest-setup: setup
	tools/setup-guest

test-guest: guest-setup deb
	EPYC_DIST="$(DIST)" EPYC_GUEST_RELEASE=12 $(PYTEST) tests/guest/test_harness.py tests/guest/test_lowlatency.py

test-matrix: guest-setup setup-interop
	tools/test-matrix $(EPYC_GUEST_RELEASES)

bench: guest-setup all deb
	@tools/apt-install bench
	EPYC_DIST="$(DIST)" $(BIN)/python tests/bench/jitter_bench.py
	EPYC_DIST="$(DIST)" $(PYTEST) -s tests/bench
