#include "layers/remote/backends/parts.h"

#include "support/parallel.h"

#define PARALLEL_PROBES 8

static int fetch_list(struct remote *remote, const struct remote_object *layer,
		      struct part_list *list, struct backoff *backoff, struct layerfs_error *err)
{
	const struct remote_object object = { "its list of parts", digest_of_list(&layer->digest),
					      .size = UNKNOWN_SIZE };
	CLEANUP(array_freep) byte_list text = { 0 };
	int ret = remote->ops->get(remote, &object, MAX_ARTIFACT_BYTES, &text, backoff, err);

	if (ret < 0)
		return ret == -EFBIG ? -EBADMSG : ret;
	return part_list_parse(text.items, text.count, list, err);
}

int parts_find(struct remote *remote, const struct remote_object *layer,
	       const struct part_list **out, struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(part_list_free) struct part_list fetched = { .digest = layer->digest };
	struct part_list *list = remote->part_lists;

	while (list && strcmp(list->digest.text, layer->digest.text) != 0)
		list = list->next;
	if (!list) {
		int ret = fetch_list(remote, layer, &fetched, backoff, err);

		if (ret < 0)
			return ret;
		list = malloc(sizeof(*list));
		if (!list)
			return error_no_memory(err);
		*list = TAKE_VALUE(fetched, (struct part_list){ 0 });
		while (!atomic_compare_exchange_weak(&remote->part_lists, &list->next, list))
			continue;
	}
	*out = list;
	return 0;
}

struct part_read {
	struct range_read *whole;
	const struct part *part;
};

static int take_from_part(void *context, uint64_t offset, const uint8_t *bytes, size_t len,
			  struct layerfs_error *err)
{
	const struct part_read *read = context;

	return read->whole->take(read->whole->context, read->part->span.offset + offset, bytes, len,
				 err);
}

static int read_part(struct remote *remote, struct remote_object object, const struct part *part,
		     struct range_read *whole, struct backoff *backoff, struct layerfs_error *err)
{
	struct section ranges[MAX_REQUEST_RANGES];
	struct range_read read = { ranges, 0, part->span.size, take_from_part,
				   .context = &(struct part_read){ whole, part } };
	int ret;

	for (size_t i = 0; i < whole->count; i++) {
		uint64_t start = MAX(whole->ranges[i].offset, part->span.offset);
		uint64_t end = MIN(section_end(whole->ranges[i]), section_end(part->span));

		if (start < end)
			ranges[read.count++] =
				(struct section){ start - part->span.offset, end - start };
	}
	if (read.count == 0)
		return 0;
	object.digest = part->digest;
	ret = remote->ops->read_blob(remote, &object, &read, backoff, err);
	whole->ranges_ignored |= read.ranges_ignored;
	return ret;
}

int parts_read(struct remote *remote, const struct remote_object *object, struct range_read *read,
	       struct backoff *backoff, struct layerfs_error *err)
{
	const struct part_list *list;
	int ret;

	if (!digest_is_of_parts(&object->digest))
		return remote->ops->read_blob(remote, object, read, backoff, err);
	ret = parts_find(remote, object, &list, backoff, err);
	if (ret == 0)
		ret = range_read_check_size(read, list->layer_bytes, err);
	for (size_t i = 0; ret == 0 && i < list->parts.count; i++)
		ret = read_part(remote, *object, &list->parts.items[i], read, backoff, err);
	return ret;
}

struct probes {
	struct remote *remote;
	const struct remote_object *object;
	const struct part_list *list;
	const struct backoff *backoff;
};

static int take_nothing(void *context, uint64_t offset, const uint8_t *bytes, size_t len,
			struct layerfs_error *err)
{
	(void)context, (void)offset, (void)bytes, (void)len, (void)err;
	return 0;
}

static int probe_part(void *context, size_t index, struct layerfs_error *err)
{
	const struct probes *probes = context;
	const struct part *part = &probes->list->parts.items[index];
	const struct section first = { part->span.offset, 1 };
	struct range_read read = { &first, 1, .take = take_nothing };
	struct backoff backoff = *probes->backoff;
	int ret = read_part(probes->remote, *probes->object, part, &read, &backoff, err);

	return ret < 0 ? error_context(err, ret, "part %zu", index + 1) : 0;
}

int parts_check(struct remote *remote, const struct remote_object *object, struct backoff *backoff,
		struct layerfs_error *err)
{
	struct probes probes = { remote, object, .backoff = backoff };
	int ret;

	if (!digest_is_of_parts(&object->digest))
		return 0;
	ret = parts_find(remote, object, &probes.list, backoff, err);
	if (ret < 0)
		return ret;
	return parallel_for(probes.list->parts.count, PARALLEL_PROBES, probe_part, &probes, err);
}
