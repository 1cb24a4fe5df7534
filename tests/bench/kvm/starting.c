/* New VMs: one from a warm snapshot, and fifty at once from a cold one. */
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "tests/bench/kvm/plain_vm.h"

#define US_PER_RUN 5
#define BURST 50
#define WORKING_SET 1024

static const struct guest_request first_request = { .op = GUEST_SLEEP };

static void time_clones(const char *row, const char *tag, int delta_runs)
{
	struct samples ours = { 0 }, peer = { 0 };
	struct plain_vm plain;
	struct vmm vmm;

	plain_export(tag);
	for (int round = 0; round < QUICK_ROUNDS; round++) {
		TIME_US(&ours, clone_of(&vmm, tag, &bench_options); call(&vmm, 0, first_request));
		vmm_stop(&vmm);
		TIME_US(&peer, plain_start(&plain, tag); plain_call(&plain, first_request));
		plain_stop(&plain);
	}
	emit(row, "us", &ours, "on a plain file", &peer,
	     1.2 + US_PER_RUN * delta_runs / sample_median(&peer));
}

void measure_clone(void)
{
	for (int size = 0; size < SIZES; size++) {
		char row[64], tag[32];
		struct vmm vmm;

		snprintf(row, sizeof(row), "new clone of a base, %s", sizes[size].name);
		time_clones(row, sizes[size].tag, 0);

		snprintf(tag, sizeof(tag), "%s-child", sizes[size].tag);
		clone_of(&vmm, sizes[size].tag, &bench_options);
		fill_from_host(&vmm, scattered(size, DIRTY_PAGES, 0, 2));
		capture_as(&vmm, tag);
		vmm_stop(&vmm);
		snprintf(row, sizeof(row), "new clone with 256 runs, %s", sizes[size].name);
		time_clones(row, tag, DIRTY_PAGES);
	}
}

/* Starts when @gate closes, and closes @done once its guest has checked its working set. */
static void burst_member(int gate, int done, uint64_t expected)
{
	struct vmm vmm;
	char byte;

	assert_int_equal(read(gate, &byte, 1), 0);
	clone_of(&vmm, sizes[SMALL].tag, &bench_options);
	assert_int_equal(sum_of(&vmm, scattered(SMALL, WORKING_SET, 0, 1)), expected);
	close(done);
	_exit(EXIT_SUCCESS);
}

static void time_burst(struct samples *samples)
{
	uint64_t expected = vmm_expected_sum(scattered(SMALL, WORKING_SET, 0, 1)), start;
	int gate[2] = { -1, -1 }, done[2] = { -1, -1 }, status;
	pid_t members[BURST];
	char byte;

	assert_true(pipe(gate) == 0 && pipe(done) == 0);
	for (int i = 0; i < BURST; i++) {
		members[i] = fork();
		assert_true(members[i] >= 0);
		if (members[i] == 0) {
			close(gate[1]);
			burst_member(gate[0], done[1], expected);
		}
	}
	close(done[1]);
	start = now_ns();
	close(gate[1]);
	assert_int_equal(read(done[0], &byte, 1), 0);
	sample_add(samples, (double)(now_ns() - start) / 1e6);

	for (int i = 0; i < BURST; i++)
		assert_true(waitpid(members[i], &status, 0) > 0 && status == 0);
	close(gate[0]);
	close(done[0]);
}

static uint64_t status_value(const char *key)
{
	CLEANUP(fclosep) FILE *status = NULL;
	char line[PATH_MAX];

	snprintf(line, sizeof(line), "%s/status", rig_mount);
	status = fopen(line, "re");
	while (status && fgets(line, sizeof(line), status))
		if (strncmp(line, key, strlen(key)) == 0)
			return strtoull(line + strlen(key), NULL, 10);
	fail_msg("the mount's status has no %s", key);
	return 0;
}

struct burst_samples {
	struct samples cold, warm, checked, cached;
};

static void forget_learnt_sets(void)
{
	run_program((const char *[]){ "find", rig_store, "-path", "*/learnt/*", "-delete", NULL });
}

static void time_bursts(struct burst_samples *samples, bool is_first)
{
	for (int round = 0; round < SLOW_ROUNDS; round++) {
		uint64_t before;

		while (status_value("working_sets_unsaved ") > 0)
			usleep(10000);
		/* The next worker has no hashes, tables or frames in its memory. */
		assert_int_equal(kill((pid_t)status_value("worker_pid "), SIGKILL), 0);
		if (is_first)
			forget_learnt_sets();
		evict_caches();
		before = status_value("pages_verified ");
		time_burst(&samples->cold);
		sample_add(&samples->checked, (double)(status_value("pages_verified ") - before));
		sample_add(&samples->cached, (double)pages_in(mount_cached_bytes()));
		time_burst(&samples->warm);
	}
}

void measure_burst(void)
{
	struct burst_samples plain = { 0 }, learnt = { 0 };

	time_bursts(&plain, true);
	time_bursts(&learnt, false);
	emit("50 KVM clones at once, cold, second restore", "ms", &learnt.cold, "warm",
	     &learnt.warm, 1.2);
	emit("50 KVM clones at once, cold, first restore", "ms", &plain.cold, "warm", &plain.warm,
	     1.2);
	emit("pages checked for those 50", "pages", &plain.checked, "pages served", &plain.cached,
	     1);
}
