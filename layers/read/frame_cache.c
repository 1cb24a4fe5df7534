#include "layers/read/frame_cache.h"

#define SET_BITS 5
#define MAX_WAYS 16
#define GOLDEN_RATIO 0x9e3779b97f4a7c15ULL

struct way {
	uint64_t serial, offset;
	uint32_t pages;
	bool checksum_is_right;
	uint64_t untaken;  /* a bit for each page */
	uint64_t last_use; /* 0 while it is free */
};

/* A frame can be in one set only, whose room is cut into ways for the longest frame so far. */
struct set {
	pthread_mutex_t lock;
	uint64_t uses;
	uint32_t way_pages, way_count;
	struct way ways[MAX_WAYS];
};

static struct set sets[1 << SET_BITS] = {
	[0 ...(1 << SET_BITS) - 1] = { .lock = PTHREAD_MUTEX_INITIALIZER },
};
/* Only address space until it is used, and a scan uses little. */
static _Alignas(PAGE_BYTES) uint8_t room[ARRAY_SIZE(sets)][MAX_FRAME_PAGES * PAGE_BYTES];

static struct set *set_of(const struct frame_order *order)
{
	uint64_t key = order->serial * GOLDEN_RATIO + order->locations->frame.offset;

	return &sets[key * GOLDEN_RATIO >> (64 - SET_BITS)];
}

static uint8_t *pages_of(const struct set *set, const struct way *way)
{
	return room[set - sets] + (size_t)(way - set->ways) * set->way_pages * PAGE_BYTES;
}

static struct way *find(struct set *set, const struct frame_order *order)
{
	for (struct way *way = set->ways; way < set->ways + set->way_count; way++)
		if (way->last_use && way->offset == order->locations->frame.offset &&
		    way->serial == order->serial && way->pages == order->locations->frame_pages &&
		    (way->checksum_is_right || !order->demands_checksum))
			return way;
	return NULL;
}

/* The first free way, or else the one that has gone unused for longest. */
static struct way *vacate(struct set *set, uint32_t pages)
{
	struct way *oldest = set->ways;

	if (pages > set->way_pages) {
		memset(set->ways, 0, sizeof(set->ways));
		set->way_pages = pages;
		set->way_count = (uint32_t)MIN(MAX_FRAME_PAGES / pages, MAX_WAYS);
	}
	for (struct way *way = set->ways; way < set->ways + set->way_count; way++)
		if (way->last_use < oldest->last_use)
			oldest = way;
	oldest->last_use = 0;
	return oldest;
}

static void deliver(struct set *set, struct way *way, const struct frame_order *order)
{
	for (size_t i = 0; i < order->count; i++) {
		uint32_t slot = order->locations[i].slot;

		memcpy(order->pages[i], pages_of(set, way) + slot * PAGE_BYTES, PAGE_BYTES);
		way->untaken &= ~(1ULL << slot);
	}
	way->last_use = way->untaken || order->locations->frame.is_shared ? ++set->uses : 0;
}

bool frame_cache_take(const struct frame_order *order)
{
	struct set *set = set_of(order);
	LOCK_SCOPE(&set->lock);
	struct way *way = find(set, order);

	if (way)
		deliver(set, way, order);
	return way;
}

int frame_cache_fill(const struct frame_order *order, int (*unpack)(void *context, uint8_t *pages),
		     void *context)
{
	const struct page_location *location = order->locations;
	struct set *set = set_of(order);
	LOCK_SCOPE(&set->lock);
	struct way *way = find(set, order);

	if (!way) {
		int ret;

		way = vacate(set, location->frame_pages);
		ret = unpack(context, pages_of(set, way));
		if (ret < 0)
			return ret;
		*way = (struct way){
			.serial = order->serial,
			.offset = location->frame.offset,
			.pages = location->frame_pages,
			.checksum_is_right = order->demands_checksum,
			.untaken = UINT64_MAX >> (64 - location->frame_pages),
		};
	}
	deliver(set, way, order);
	return 0;
}
