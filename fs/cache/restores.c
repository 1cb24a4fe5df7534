#include "fs/cache/restores.h"

#include "fs/daemon/log.h"
#include "support/io.h"

#define LIFETIME_NS 5000000000ULL

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, restore) restores; /* the newest first */
static atomic_size_t restore_count;   /* so that most reads need no lock */

#define FOR_EACH_RESTORE(restore)                                                                  \
	for (struct restore *restore = LIST_FIRST(&restores); restore;                             \
	     restore = LIST_NEXT(restore, link))

/* Hold the lock for these two. */
static struct restore *use(struct restore *restore)
{
	if (restore)
		restore->users++;
	return restore;
}

static struct restore *with_key(const struct node_key *file)
{
	FOR_EACH_RESTORE(restore)
	if (key_compare(&restore->place.key, file) == 0)
		return restore;
	return NULL;
}

struct restore *restore_find(const struct node_key *file)
{
	if (restore_count == 0)
		return NULL;

	LOCK_SCOPE(&lock);
	return use(with_key(file));
}

static bool has_layer(const struct stack *stack, const struct layer *layer)
{
	for (size_t i = 0; i < stack->layer_count; i++)
		if (stack->layers[i] == layer)
			return true;
	return false;
}

struct restore *restore_find_composed(const struct layer *layer)
{
	struct restore *found = NULL;

	if (restore_count == 0)
		return NULL;

	LOCK_SCOPE(&lock);
	FOR_EACH_RESTORE(restore)
	if (restore->was_composed && has_layer(restore->file->stack, layer) &&
	    (!found || (!found->waiting_handle && restore->waiting_handle)))
		found = restore;
	return use(found);
}

/* Takes *@file if there is none yet. */
static struct restore *find_or_add(const struct place *place, const struct layerfs_id *owner,
				   struct content **file)
{
	LOCK_SCOPE(&lock);
	struct restore *restore = with_key(&place->key);

	if (!restore && (restore = calloc(1, sizeof(*restore)))) {
		restore->file = TAKE_PTR(*file);
		restore->place = *place;
		restore->owner = *owner;
		restore->made_at = now_ns();
		pthread_mutex_init(&restore->loading, NULL);
		sem_init(&restore->queued, 0, 1);
		LIST_INSERT_HEAD(&restores, restore, link);
		restore_count++;
	}
	return use(restore);
}

struct restore *restore_get(struct worker *worker, const struct origin *origin)
{
	CLEANUP(content_putp) struct content *snapshot = NULL, *file = NULL;
	struct contents *contents = &worker->contents;
	const struct layerfs_id *owner;

	if (content_get_manifest(contents, &origin->id, &snapshot, NULL) < 0 ||
	    content_get_file(contents, origin, &file, BLOB_WAIT, NULL) < 0)
		return NULL;
	owner = working_set_owner(worker->store, &snapshot->manifest->entries[origin->entry]);
	return owner ? find_or_add(&(struct place){ file->key, *origin }, owner, &file) : NULL;
}

void restore_put(struct restore *restore)
{
	if (!restore)
		return;

	LOCK_SCOPE(&lock);
	restore->users--;
}

bool restore_load(struct worker *worker, struct restore *restore)
{
	const struct stack *stack = restore->file->stack;
	LOCK_SCOPE(&restore->loading);
	struct layerfs_error err;
	int ret;

	if (TAKE_VALUE(restore->was_loaded, true))
		return restore->copy;
	ret = working_set_open_of(worker->store, &restore->owner, stack->length, &restore->set,
				  &err);
	if (ret < 0 && ret != -ENOENT)
		log_warning(err.message);
	if (ret == 0)
		restore->copy = working_set_copy_new(restore->set, stack, &restore->owner);
	return restore->copy;
}

static struct restore *take_expired(void)
{
	LOCK_SCOPE(&lock);

	FOR_EACH_RESTORE(restore)
	{
		if (restore->users == 0 && now_ns() - restore->made_at > LIFETIME_NS) {
			LIST_REMOVE(restore, link);
			restore_count--;
			return restore;
		}
	}
	return NULL;
}

void restores_expire(void)
{
	for (struct restore *expired; (expired = take_expired()); free(expired)) {
		working_set_copy_free(expired->copy);
		working_set_close(expired->set);
		content_put(expired->file);
	}
}
