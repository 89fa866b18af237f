# The CPU back end's tests in builds of their own. The main Makefile includes this.

cpu_tests = cmake -S tests/cpp/cpu -B build/$(1) -G Ninja --log-level=WARNING $(2) \
  && cmake --build build/$(1) -j $(JOBS) \
  && TILEWISE_TEST_CASES=$${TILEWISE_TEST_CASES:-60} ctest --test-dir build/$(1) --output-on-failure

.PHONY: test-sanitizers test-neon

test-sanitizers: $(call needs,build)
	$(call cpu_tests,sanitizers,-DSANITIZE=ON -DCMAKE_CXX_FLAGS=-O1)

# Needs Debian's or Ubuntu's g++-aarch64-linux-gnu, qemu-user and googletest.
# qemu-user cannot start a thread after a fork, and the sweep of thread counts is slow there.
test-neon: export GTEST_FILTER = -Cpu.RunsInAForkedChild:Cpu.BitsDoNotDependOnThreads
test-neon: $(call needs,build)
	$(call cpu_tests,neon,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS=-O1 \
	  "-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64;-L;/usr/aarch64-linux-gnu")
