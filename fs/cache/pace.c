#include "fs/cache/pace.h"

#include "support/pipeline.h"

/* Pages for each core. */
#define ROOM_FOR_SCAN 512
#define ROOM_FOR_WAITING_GUEST 128
#define ROOM_BESIDE_GUEST 16
/* One prefetcher keeps no more busy. */
#define MAX_CORES 4
#define CHECK_EVERY_PAGES 128
/* As many as there are probes in so many pages, or in a tick: the guest does little but wait. */
#define FAULTS_OF_WAITING_GUEST (CHECK_EVERY_PAGES / PROBED_GROUP_PAGES)
#define TICK_US 500
#define TICKS_OF_IDLE_GUEST 30

/* So holding back costs a guest one fault for 16 pages at worst. */
#define LEAD_PAGES 1024
#define LEAD_PAGES_A_FAULT (PROBED_GROUP_PAGES / 2)

static size_t count_cores(void)
{
	return MIN(pipeline_threads(), MAX_CORES);
}

struct pace pace_of_scan(void)
{
	return (struct pace){ .room = count_cores() * ROOM_FOR_SCAN };
}

struct pace pace_of_set(const struct restore *restore, size_t position)
{
	const size_t cores = count_cores();

	return (struct pace){
		cores * ROOM_BESIDE_GUEST, restore, cores, position, position, restore->faults
	};
}

/* Without probes, nothing shows how far the guest has come. */
static bool is_far_ahead(const struct pace *pace)
{
	return pace->restore->probe != NO_PROBES &&
	       pace->position > LEAD_PAGES + pace->faults * LEAD_PAGES_A_FAULT;
}

static uint64_t take_new_faults(struct pace *pace)
{
	const uint64_t before = TAKE_VALUE(pace->faults, pace->restore->faults);

	return pace->faults - before;
}

/* Returns the faults of the last tick. */
static uint64_t give_way(struct pace *pace, uint64_t faults)
{
	for (int idle = 0;
	     faults < FAULTS_OF_WAITING_GUEST && idle < TICKS_OF_IDLE_GUEST && is_far_ahead(pace);
	     idle = faults ? 0 : idle + 1) {
		usleep(TICK_US);
		faults = take_new_faults(pace);
	}
	return faults;
}

void pace_advance(struct pace *pace, size_t pages)
{
	uint64_t faults;

	pace->position += pages;
	if (!pace->restore || pace->position < pace->checked_at + CHECK_EVERY_PAGES)
		return;
	pace->checked_at = pace->position;
	faults = take_new_faults(pace);
	if (faults > 0)
		faults = give_way(pace, faults);
	pace->room = pace->cores * (faults >= FAULTS_OF_WAITING_GUEST ? ROOM_FOR_WAITING_GUEST
								      : ROOM_BESIDE_GUEST);
}
