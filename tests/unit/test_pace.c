/* The prefetcher's sleeps are counted, not slept, and the guest faults during them. */
#include "tests/fixtures/fixture.h"

#include "fs/cache/pace.h"

#define FAR_AHEAD 10000
#define STEP 128

static struct restore restore;
static unsigned ticks, busy_ticks, faults_a_tick;

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int usleep(useconds_t microseconds)
{
	(void)microseconds;
	if (ticks++ < busy_ticks)
		restore.faults += faults_a_tick;
	return 0;
}

/* One step from @position, during which the guest has so many @faults. */
static struct pace step(size_t position, unsigned faults, unsigned then_a_tick, unsigned for_ticks)
{
	struct pace pace;

	restore.faults = ticks = 0;
	pace = pace_of_set(&restore, position);
	restore.faults = faults;
	faults_a_tick = then_a_tick;
	busy_ticks = for_ticks;
	pace_advance(&pace, STEP);
	return pace;
}

static void it_waits_for_no_guest_that_is_idle_or_close_behind(void **state)
{
	(void)state;
	step(FAR_AHEAD, 0, 0, 0);
	assert_int_equal(ticks, 0);
	step(0, 1, 1, 100);
	assert_int_equal(ticks, 0);
}

static void it_gives_way_to_a_guest_at_work_until_that_rests(void **state)
{
	(void)state;
	step(FAR_AHEAD, 1, 1, 100);
	assert_in_range(ticks, 101, 200);
}

static void a_guest_that_never_rests_still_gets_its_set(void **state)
{
	(void)state;
	step(FAR_AHEAD, 1, 1, FAR_AHEAD);
	assert_in_range(restore.faults, FAR_AHEAD / 32, FAR_AHEAD / 16);
}

static void a_guest_that_waits_gets_all_speed(void **state)
{
	const size_t beside = step(FAR_AHEAD, 0, 0, 0).room;

	(void)state;
	assert_true(step(FAR_AHEAD, 4, 0, 0).room > beside);
	assert_int_equal(ticks, 0);
	assert_true(step(FAR_AHEAD, 1, 4, 100).room > beside);
	assert_int_equal(ticks, 1);
}

static void a_recorded_set_is_not_held_back(void **state)
{
	(void)state;
	restore.probe = NO_PROBES;
	step(FAR_AHEAD, 1, 1, 100);
	restore.probe = 0;
	assert_int_equal(ticks, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(it_waits_for_no_guest_that_is_idle_or_close_behind),
		cmocka_unit_test(it_gives_way_to_a_guest_at_work_until_that_rests),
		cmocka_unit_test(a_guest_that_never_rests_still_gets_its_set),
		cmocka_unit_test(a_guest_that_waits_gets_all_speed),
		cmocka_unit_test(a_recorded_set_is_not_held_back),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
