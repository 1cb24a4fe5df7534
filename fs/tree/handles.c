#include "fs/tree/handles.h"

#include <search.h>

#include "layers/store/lease.h"

struct lease {
	struct layerfs_id id;
	size_t users;
};

static uint64_t handle_number(uint64_t unique, uint32_t position)
{
	/* The top bit keeps it from 0 when the IDs of requests have grown past the other bits. */
	return 1ULL << 63 | unique << HANDLE_INDEX_BITS | position;
}

/* Hold the lock. */
static int count_lease(struct handles *handles, const struct layerfs_id *id,
		       struct layerfs_error *err)
{
	CLEANUP(freep) struct lease *fresh = calloc(1, sizeof(*fresh));
	struct lease **found;

	if (!fresh)
		return error_no_memory(err);
	fresh->id = *id;
	found = tsearch(fresh, &handles->leases, id_compare);
	if (!found)
		return error_no_memory(err);
	if (*found == fresh)
		fresh = NULL;
	(*found)->users++;
	return 0;
}

/* Hold the lock. */
static void drop_lease(struct handles *handles, const struct layerfs_id *id)
{
	struct lease *lease = *(struct lease **)tfind(id, &handles->leases, id_compare);

	if (--lease->users > 0)
		return;
	lease_release(handles->state->lease_fd, id);
	tdelete(id, &handles->leases, id_compare);
	free(lease);
}

/* What a tenant was given stays for as long as its mount. */
static int lease_only_snapshots(struct handles *handles, struct layerfs_error *err)
{
	const struct mount_options *options = &handles->state->options;
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < options->only_count; i++) {
		ret = count_lease(handles, &options->only[i].id, err);
		if (ret == 0)
			ret = lease_take(handles->state->lease_fd, &options->only[i].id, err);
	}
	return ret;
}

int handles_init(struct handles *handles, struct mount_state *state, struct layerfs_error *err)
{
	int ret = 0;

	*handles = (struct handles){ .state = state, .lock = PTHREAD_MUTEX_INITIALIZER };
	handles->files = calloc(MAX_HANDLES, sizeof(*handles->files));
	if (!handles->files)
		return error_no_memory(err);

	for (uint32_t i = 0; ret == 0 && i < state->handle_count; i++) {
		struct handle *handle = handles->files[i].handle = &state->handles[i];

		if (!handle->number)
			ret = array_push(&handles->unused, i) < 0 ? error_no_memory(err) : 0;
		else if (handle->locator.origin.kind != ORIGIN_NONE)
			ret = count_lease(handles, &handle->locator.origin.id, err);
	}
	return ret < 0 ? ret : lease_only_snapshots(handles, err);
}

static int record_handle(struct handles *handles, const struct locator *locator, uint64_t unique,
			 struct open_file **file, struct layerfs_error *err)
{
	LOCK_SCOPE(&handles->lock);
	struct mount_state *state = handles->state;
	uint32_t position;

	if (handles->unused.count == 0 && (state->handle_count == MAX_HANDLES ||
					   array_push(&handles->unused, state->handle_count++) < 0))
		return error_set(err, -ENFILE, "no room for more than %u open files",
				 state->handle_count);
	if (locator->origin.kind != ORIGIN_NONE &&
	    count_lease(handles, &locator->origin.id, err) < 0)
		return -ENOMEM;

	position = handles->unused.items[--handles->unused.count];
	*file = &handles->files[position];
	**file = (struct open_file){ .handle = &state->handles[position] };
	(*file)->handle->locator = *locator;
	(*file)->handle->node_id = 0;
	(*file)->handle->text_len = 0;
	(*file)->handle->number = handle_number(unique, position);
	return 0;
}

int handles_open(struct handles *handles, const struct locator *locator, uint64_t unique,
		 struct open_file **file, struct layerfs_error *err)
{
	int ret = record_handle(handles, locator, unique, file, err);

	if (ret < 0 || locator->origin.kind == ORIGIN_NONE)
		return ret;
	/* Each opener takes it, outside the lock: it may have to wait for gc. */
	ret = lease_take(handles->state->lease_fd, &locator->origin.id, err);
	if (ret < 0)
		handles_close(handles, *file);
	return ret;
}

void handles_close(struct handles *handles, struct open_file *file)
{
	content_put(atomic_exchange(&file->content, NULL));
	listing_free(&file->names);
	free(TAKE_PTR(file->report));

	LOCK_SCOPE(&handles->lock);
	if (file->handle->locator.origin.kind != ORIGIN_NONE)
		drop_lease(handles, &file->handle->locator.origin.id);
	file->handle->number = 0;
	/* Without memory the record lies idle until the next worker. */
	(void)array_push(&handles->unused, (uint32_t)(file - handles->files));
}

struct open_file *handles_find_by_request(const struct handles *handles, uint64_t unique)
{
	for (uint32_t i = 0; i < handles->state->handle_count; i++)
		if (handles->state->handles[i].number == handle_number(unique, i))
			return &handles->files[i];
	return NULL;
}

struct open_file *handles_find(const struct handles *handles, uint64_t number)
{
	size_t position = number % MAX_HANDLES;

	return handles->state->handles[position].number == number ? &handles->files[position]
								  : NULL;
}

void handles_find_origin(struct handles *handles, struct locator *locator)
{
	LOCK_SCOPE(&handles->lock);

	for (uint32_t i = 0; i < handles->state->handle_count; i++) {
		const struct handle *handle = &handles->state->handles[i];

		if (handle->number && handle->node_id &&
		    key_compare(&handle->locator.key, &locator->key) == 0)
			locator->origin = handle->locator.origin;
	}
}

int open_file_content(struct open_file *file, struct contents *contents,
		      const struct content **content, const struct read_mode *mode,
		      struct layerfs_error *err)
{
	struct content *loaded, *none = NULL;
	int ret;

	if (!file->content) {
		ret = content_get(contents, &file->handle->locator, &loaded, mode, err);
		if (ret < 0)
			return ret;
		if (!atomic_compare_exchange_strong(&file->content, &none, loaded))
			content_put(loaded);
	}
	*content = file->content;
	return 0;
}
