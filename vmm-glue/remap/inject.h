/*
 * Makes system calls on the memory of a frozen process, whatever its jail and its seccomp filter.
 *
 * One of its threads is made to clone a helper that shares nothing with it but the memory. The
 * helper takes the descriptors and makes the calls, with its filter suspended, and then it is
 * killed and reaped. No thread of the process runs meanwhile, so none can tamper with those calls.
 *
 * Call it under guard_run(), so that it gets to its end. Should it be killed even so, the kernel
 * kills the helper, the process waits until that is dead, and the thread restores its own
 * registers. Only a thread that was about to clone or to reap the helper then meets its filter,
 * which the kernel suspends no longer than the tracer lives.
 */
#pragma once

#include "vmm-glue/compose/kernel.h"
#include "vmm-glue/process/freeze.h"

#define INJECT_MAX_FDS 253
/* The calls know the descriptors by the numbers from this one on. */
#define INJECT_FIRST_FD 2

typedef ARRAY(int) fd_list;

/*
 * Makes @calls in order, up to the first that fails with anything but EINVAL. With @keeps_policy,
 * each mapping gets the NUMA policy of the one that it replaces.
 */
int inject_calls(const struct frozen *process, const call_list *calls, const fd_list *fds,
		 bool keeps_policy, struct layerfs_error *err);
/* Makes one @call that opens a descriptor, and returns that as one of ours. */
int inject_open(const struct frozen *process, const struct system_call *call,
		struct layerfs_error *err);
