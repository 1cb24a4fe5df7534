#include "layers/records/ancestry.h"

#include <fcntl.h>

#define FULL_SET 128
#define MAX_RECORD_BYTES (64 * MIB)

struct record_name {
	char text[ID_HEX_DIGITS + sizeof(".ancestry")];
};

static struct record_name record_name(const struct layerfs_id *id)
{
	struct record_name name;

	snprintf(name.text, sizeof(name.text), "%s.ancestry", id_hex(id).text);
	return name;
}

int short_id_compare(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct short_id));
}

/* Takes the start of each of @count @ids of @size bytes. */
static int add(ancestry *set, const void *ids, size_t count, size_t size, struct layerfs_error *err)
{
	const size_t total = set->count + count;

	if (count == 0)
		return 0;
	if (array_reserve(set, count) < 0)
		return error_no_memory(err);
	for (size_t i = 0; i < count; i++)
		memcpy(&set->items[set->count + i], (const char *)ids + i * size,
		       sizeof(struct short_id));
	array_sort(set->items, total, sizeof(struct short_id), short_id_compare);
	set->count = 1;
	for (size_t i = 1; i < total; i++)
		if (short_id_compare(&set->items[i], &set->items[set->count - 1]) != 0)
			set->items[set->count++] = set->items[i];
	return 0;
}

int ancestry_add(ancestry *set, const id_list *ids, struct layerfs_error *err)
{
	return add(set, ids->items, ids->count, sizeof(*ids->items), err);
}

int ancestry_add_lineage(ancestry *set, const struct lineage *lineage, struct layerfs_error *err)
{
	return add(set, &lineage->parent, lineage->has_parent, sizeof(lineage->parent), err)
		       ?: add(set, lineage->ancestors, lineage->ancestor_count,
			      sizeof(struct short_id), err);
}

static bool is_lost(int ret)
{
	return ret == -ENOENT || ret == -EBADMSG || ret == -EIO || ret == -EFBIG;
}

int ancestry_load(ancestry *set, const struct layerfs_store *store, const struct layerfs_id *id,
		  struct layerfs_error *err)
{
	CLEANUP(provenance_free) struct provenance own = { 0 };
	CLEANUP(freep) char *bytes = NULL;
	size_t len = 0;
	int ret = provenance_load(store, id, NULL, &own, err);

	if (ret == 0 || is_lost(ret))
		ret = store_read(store, AREA_PROVENANCE, record_name(id).text, MAX_RECORD_BYTES,
				 &bytes, &len, err);
	if (ret < 0 && !is_lost(ret))
		return ret;
	return ancestry_add_lineage(set, &own.lineage, err)
		       ?: add(set, bytes, len / sizeof(struct short_id), sizeof(struct short_id),
			      err);
}

bool ancestry_has(const ancestry *set, const struct layerfs_id *id)
{
	return set->count > 0 &&
	       bsearch(id, set->items, set->count, sizeof(*set->items), short_id_compare);
}

static bool is_joint(const struct layerfs_store *store, const struct layerfs_id *id)
{
	struct stat st;

	return fstatat(store->area_fds[AREA_PROVENANCE], record_name(id).text, &st,
		       AT_SYMLINK_NOFOLLOW) == 0 &&
	       (size_t)st.st_size >= FULL_SET * sizeof(struct short_id);
}

int ancestry_take_over(ancestry *set, const struct layerfs_store *store,
		       const struct layerfs_id *source, struct layerfs_error *err)
{
	return is_joint(store, source) ? 0 : ancestry_load(set, store, source, err);
}

static void leave_out(ancestry *set, const struct layerfs_id *id)
{
	size_t count = 0;

	for (size_t i = 0; i < set->count; i++)
		if (short_id_compare(&set->items[i], id) != 0)
			set->items[count++] = set->items[i];
	set->count = count;
}

int ancestry_stage(ancestry *set, const struct layerfs_store *store, struct staging *staging,
		   const struct layerfs_id *id, const struct lineage *lineage,
		   struct layerfs_error *err)
{
	CLEANUP(array_freep) ancestry known = { 0 };
	/* One that is made again keeps its first lineage. */
	int ret = store_has(store, AREA_SNAPSHOTS, id) ? ancestry_load(&known, store, id, err)
						       : ancestry_add_lineage(&known, lineage, err);

	leave_out(set, id);
	if (ret == 0)
		ret = add(set, known.items, known.count, sizeof(*known.items), err);
	if (ret < 0 || set->count == known.count)
		return ret;
	return staging_put(staging, AREA_PROVENANCE, record_name(id).text, set->items,
			   set->count * sizeof(*set->items), err);
}

/* Moves those of @others that @id descends from to @joints. */
static int take_joints_of(const struct layerfs_store *store, const struct layerfs_id *id,
			  id_list *others, id_list *joints, struct layerfs_error *err)
{
	CLEANUP(array_freep) ancestry set = { 0 };
	int ret = others->count > 0 ? ancestry_load(&set, store, id, err) : 0;

	for (size_t i = others->count; ret == 0 && i-- > 0;) {
		if (!ancestry_has(&set, &others->items[i]))
			continue;
		if (array_push(joints, others->items[i]) < 0)
			return error_no_memory(err);
		others->items[i] = others->items[--others->count];
	}
	return ret;
}

int ancestry_list_joints(const struct layerfs_store *store, const id_list *ids, const bool *kept,
			 id_list *joints, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list others = { 0 };
	int ret = 0;

	for (size_t i = 0; i < ids->count; i++)
		if (!kept[i] && is_joint(store, &ids->items[i]) &&
		    array_push(&others, ids->items[i]) < 0)
			return error_no_memory(err);
	for (size_t i = 0; ret == 0 && i < ids->count; i++)
		ret = kept[i] ? take_joints_of(store, &ids->items[i], &others, joints, err) : 0;
	for (size_t i = 0; ret == 0 && i < joints->count; i++)
		ret = take_joints_of(store, &joints->items[i], &others, joints, err);
	id_list_sort(joints);
	return ret;
}

bool is_joint_record(const id_list *joints, const char *name)
{
	struct layerfs_id owner;

	return store_name_owner(name, &owner) && id_list_find(joints, &owner) &&
	       strcmp(name, record_name(&owner).text) == 0;
}
