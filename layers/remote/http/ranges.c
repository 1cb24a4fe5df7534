#include "layers/remote/http/ranges.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define MULTIPART_TYPE "multipart/byteranges"
#define RANGE_FIELD "Content-Range:"
#define MAX_PART_HEADER_BYTES KIB

static uint64_t end_of_read(const struct range_read *read)
{
	const struct section *last = &read->ranges[read->count - 1];

	return last->offset + last->size;
}

int range_read_check_size(struct range_read *read, uint64_t size, struct layerfs_error *err)
{
	if (size == UNKNOWN_SIZE)
		return 0;
	if (read->file_size != UNKNOWN_SIZE && size != read->file_size)
		return error_set(err, -EBADMSG, "the file has %" PRIu64 " bytes, not %" PRIu64,
				 size, read->file_size);
	if (size < end_of_read(read))
		return error_set(err, -EBADMSG, "the file is cut short");
	read->file_size = size;
	return 0;
}

static int read_part_range(struct range_decoder *decoder, const char *text, size_t len,
			   struct layerfs_error *err)
{
	uint64_t total;

	if (!content_range_parse(text, len, &decoder->part, &total))
		return error_set(err, -EPROTO, "the answer has no valid Content-Range");
	return range_read_check_size(decoder->read, total, err);
}

/* Some proxies send a part with the status 200. Others add the field to a whole file. */
static bool is_part(const struct http_response *response, const char *range)
{
	struct section part;
	uint64_t total;

	return response->status == 206 ||
	       (content_range_parse(range, strlen(range), &part, &total) &&
		(response->length == UNKNOWN_SIZE || response->length == part.size));
}

static int start_answer(struct range_decoder *decoder, const struct http_response *response,
			struct layerfs_error *err)
{
	const char *type = response->fields[HTTP_CONTENT_TYPE] ?: "";
	const char *range = response->fields[HTTP_CONTENT_RANGE] ?: "";
	struct range_read *read = decoder->read;

	decoder->started = true;
	decoder->multipart = strncasecmp(type, MULTIPART_TYPE, strlen(MULTIPART_TYPE)) == 0;
	decoder->in_part = !decoder->multipart;
	if (decoder->multipart)
		return 0;
	if (is_part(response, range))
		return read_part_range(decoder, range, strlen(range), err);

	/* Such a server may still honour one range at a time, as S3 does. */
	if (read->count > 1)
		return error_set(err, -EPROTO, "the server takes one range at a time");
	read->ranges_ignored = true;
	decoder->part = (struct section){ 0, UNKNOWN_SIZE };
	return range_read_check_size(read, response->length, err);
}

/* Records that the bytes from @start to @end have arrived. */
static void cover(struct range_decoder *decoder, uint64_t start, uint64_t end)
{
	const struct range_read *read = decoder->read;

	for (; decoder->next_range < read->count; decoder->next_range++) {
		const struct section *range = &read->ranges[decoder->next_range];

		decoder->reached = MAX(decoder->reached, range->offset);
		if (start > decoder->reached)
			return;
		decoder->reached = MAX(decoder->reached, end);
		if (decoder->reached < range->offset + range->size)
			return;
	}
}

static int take_part(struct range_decoder *decoder, const uint8_t *bytes, size_t len,
		     struct layerfs_error *err)
{
	struct range_read *read = decoder->read;
	uint64_t offset = decoder->part.offset, end = end_of_read(read);
	size_t wanted = offset < end ? (size_t)MIN(len, end - offset) : 0;
	int ret = wanted ? read->take(read->context, offset, bytes, wanted, err) : 0;

	if (ret < 0)
		return ret;
	cover(decoder, offset, offset + wanted);
	decoder->part.offset += len;
	decoder->part.size -= len;
	decoder->in_part = decoder->part.size > 0;
	return wanted < len ? HTTP_ENOUGH : 0;
}

/* Each part says how long it is, so the boundary need not be looked for. */
static int take_between_parts(struct range_decoder *decoder, char byte, struct layerfs_error *err)
{
	size_t len = decoder->line_len, name_len = strlen(RANGE_FIELD);

	if (byte != '\n') {
		if (byte != '\r' && len < sizeof(decoder->line))
			decoder->line[decoder->line_len++] = byte;
		return 0;
	}
	decoder->line_len = 0;
	if (len > name_len && strncasecmp(decoder->line, RANGE_FIELD, name_len) == 0)
		return read_part_range(decoder, decoder->line + name_len, len - name_len, err);
	decoder->in_part = len == 0 && decoder->part.size > 0;
	return 0;
}

static int receive(void *context, const struct http_response *response, const uint8_t *bytes,
		   size_t len, struct layerfs_error *err)
{
	struct range_decoder *decoder = context;
	int ret = decoder->started ? 0 : start_answer(decoder, response, err);

	while (ret == 0 && len > 0) {
		size_t step = decoder->in_part ? (size_t)MIN(len, decoder->part.size) : 1;

		if (decoder->in_part)
			ret = take_part(decoder, bytes, step, err);
		else if (decoder->multipart)
			ret = take_between_parts(decoder, (char)*bytes, err);
		else
			ret = HTTP_ENOUGH;
		if (ret == 0 && step > decoder->budget)
			ret = HTTP_ENOUGH;
		decoder->budget -= MIN(step, decoder->budget);
		bytes += step;
		len -= step;
	}
	return ret;
}

void range_decoder_start(struct range_decoder *decoder, struct range_read *read,
			 struct http_request *request)
{
	size_t used = 0;

	*decoder = (struct range_decoder){
		.read = read,
		.budget = end_of_read(read) + (read->count + 1) * MAX_PART_HEADER_BYTES,
	};
	for (const struct section *range = read->ranges; range < read->ranges + read->count;
	     range++)
		used += (size_t)snprintf(decoder->request + used, sizeof(decoder->request) - used,
					 "%s%" PRIu64 "-%" PRIu64, used ? "," : "", range->offset,
					 range->offset + range->size - 1);
	request->range = decoder->request;
	request->receive = receive;
	request->context = decoder;
}

int range_decoder_finish(const struct range_decoder *decoder, int sent,
			 const struct http_response *response, struct layerfs_error *err)
{
	int ret;

	if (decoder->next_range == decoder->read->count)
		return 0;
	if (sent == -EBADMSG && http_is_web_page(response))
		return error_context(err, sent, "the server sent a web page");
	if (sent < 0)
		return sent;
	if (response->status == 200 && response->length == 0)
		return error_set(err, -EBADMSG, "the server answered 200 with an empty body");
	if (response->status == 416)
		return error_set(err, -EBADMSG, "the file is cut short");
	ret = http_check(response, err);
	return ret < 0 ? ret
		       : error_set(err, REMOTE_AWAY, "the answer lacks bytes that were asked for");
}
