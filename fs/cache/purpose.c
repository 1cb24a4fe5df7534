#include "fs/cache/purpose.h"

#include <fcntl.h>

#include "fs/daemon/threads.h"
#include "layers/records/working_set.h"
#include "support/proc.h"

#define REMEMBERED_THREADS 1024
#define SHIM_NAME "liblayerfs-preload"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct last_map {
	pid_t thread;
	struct subject subject;
} last_maps[REMEMBERED_THREADS];

static struct subject subject_of(struct contents *contents, const struct origin *origin)
{
	CLEANUP(content_putp) struct content *snapshot = NULL;
	struct subject subject = { 0 };
	const struct layerfs_id *owner;

	if (content_get_manifest(contents, &origin->id, &snapshot, NULL) < 0)
		return subject;
	subject.place = place_of_file(snapshot->manifest, origin->entry);
	owner = working_set_owner(contents->store, &snapshot->manifest->entries[origin->entry]);
	subject.has_working_set = owner;
	if (owner)
		subject.working_set_owner = *owner;
	return subject;
}

void purpose_note_map(struct contents *contents, const struct opener *opener,
		      const struct origin *file)
{
	const struct last_map map = { opener->thread, subject_of(contents, file) };
	LOCK_SCOPE(&lock);

	last_maps[opener->thread % REMEMBERED_THREADS] = map;
}

static struct subject last_map_of(pid_t thread)
{
	LOCK_SCOPE(&lock);
	const struct last_map *last = &last_maps[thread % REMEMBERED_THREADS];

	return last->thread == thread ? last->subject : (struct subject){ 0 };
}

static bool load_subject(struct contents *contents, struct purpose *purpose)
{
	return purpose->subject.place.origin.kind != ORIGIN_NONE &&
	       content_get(contents, &purpose->subject.place, &purpose->file, NULL) == 0;
}

bool purpose_of_flat(struct contents *contents, const struct origin *file, struct purpose *purpose)
{
	purpose->subject = subject_of(contents, file);
	return load_subject(contents, purpose);
}

bool purpose_find(struct contents *contents, const struct open_file *opened,
		  const struct opener *opener, struct purpose *purpose)
{
	const struct place *place = &opened->handle->place;
	const struct stack *stack = opened->content->stack;

	if (!stack || stack->layer_count == 0)
		return false;
	if (place->origin.kind != ORIGIN_LAYER)
		return purpose_of_flat(contents, &place->origin, purpose);
	purpose->subject = last_map_of(opener->thread);
	purpose->layer = stack->layers[0];
	purpose->view = place->key.kind == NODE_PAGES ? LAYER_PACKED : LAYER_FLAT;
	return load_subject(contents, purpose);
}

void purpose_release(struct purpose *purpose)
{
	content_put(TAKE_PTR(purpose->file));
}

bool purpose_locate(const struct purpose *purpose, uint64_t page, uint64_t *in_opened)
{
	struct piece piece;

	*in_opened = page;
	if (!purpose->layer)
		return true;
	piece = piece_at(purpose->file->stack, page);
	*in_opened = piece.source;
	return piece.layer == purpose->layer && piece.view == purpose->view;
}

/* A program under `layerfs run` opens the flat file before the shim has a say. */
static bool has_shim(pid_t thread)
{
	static const char variable[] = "LD_PRELOAD=";
	CLEANUP(freep) char *environment = NULL;
	size_t len;

	threads_will_block(); /* on the lock of its mappings, which it may hold across a fault */
	if (thread == 0 || proc_read(thread, "environ", &environment, &len) < 0)
		return false;
	for (const char *at = environment; at < environment + len; at += strlen(at) + 1)
		if (strncmp(at, variable, strlen(variable)) == 0 && strstr(at, SHIM_NAME))
			return true;
	return false;
}

void opener_inspect(struct contents *contents, const struct open_file *opened,
		    struct opener *opener)
{
	CLEANUP(content_putp) struct content *snapshot = NULL;
	const struct origin *origin = &opened->handle->place.origin;

	if (!opened->content->stack || origin->kind == ORIGIN_LAYER ||
	    content_get_manifest(contents, &origin->id, &snapshot, NULL) < 0)
		return;
	if (working_set_owner(contents->store, &snapshot->manifest->entries[origin->entry]))
		opener->has_shim = has_shim(opener->thread);
}

bool opener_will_compose(const struct opener *opener)
{
	return (opener->flags & O_NONBLOCK) || opener->has_shim;
}
