/* Asking for ranges of a file, and making sense of whatever the server sends instead. No I/O. */
#pragma once

#include "layers/remote/http/message.h"

/* As many as fit into the header line that common servers accept. */
#define MAX_REQUEST_RANGES 128

struct range_read {
	const struct section *ranges; /* ascending, apart, and none empty */
	size_t count;
	uint64_t file_size; /* another is -EBADMSG. UNKNOWN_SIZE is replaced if the server tells. */

	/* May also get bytes before and between the ranges, but none after the last. */
	int (*take)(void *context, uint64_t offset, const uint8_t *bytes, size_t len,
		    struct layerfs_error *err);
	void *context;
	bool ranges_ignored; /* set if the server began to send the whole file */
};

/* Learns or compares the size of the file. -EBADMSG also if the ranges pass its end. */
int range_read_check_size(struct range_read *read, uint64_t size, struct layerfs_error *err);

/* Decodes a whole file, one range or multipart/byteranges, as it arrives. */
struct range_decoder {
	struct range_read *read;
	char request[MAX_REQUEST_RANGES * 42];
	bool started, multipart;
	struct section part; /* what is left of the one that is arriving */
	bool in_part;
	uint64_t reached;  /* the file is covered up to here, as far as it was asked for */
	size_t next_range; /* the first that is not covered */
	char line[128];	   /* between parts */
	size_t line_len;
	uint64_t budget; /* of bytes that the answer may still have */
};

/* Makes @request ask for @read, and feed @decoder. */
void range_decoder_start(struct range_decoder *decoder, struct range_read *read,
			 struct http_request *request);
/* Takes what http_send() returned. 0 only if every range arrived. */
int range_decoder_finish(const struct range_decoder *decoder, int sent,
			 const struct http_response *response, struct layerfs_error *err);
